package sim

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
)

// refusal is an error that the client is told of. Any other drops the connection.
type refusal struct {
	status               int
	kind, param, message string
}

func (r *refusal) Error() string { return r.message }

var (
	errNoRoute      error = refuse(http.StatusNotFound, "Not Found")
	errWrongMethod  error = refuse(http.StatusMethodNotAllowed, "Method Not Allowed")
	errUnauthorized error = refuse(http.StatusUnauthorized, "Unauthorized")
)

func refuse(status int, format string, args ...any) *refusal {
	kind := strings.TrimSuffix(strings.ReplaceAll(http.StatusText(status), " ", ""), "Error") + "Error"
	return &refusal{status: status, kind: kind, message: fmt.Sprintf(format, args...)}
}

func invalid(param, format string, args ...any) *refusal {
	r := refuse(http.StatusBadRequest, format, args...)
	r.param = param
	return r
}

// body words a refusal as an engine does on a route.
func (r *refusal) body(engine, path string) object {
	body := object{"message": r.message, "type": r.kind, "param": orNull(r.param), "code": r.status}
	switch {
	case errors.Is(r, errNoRoute), errors.Is(r, errWrongMethod):
		return object{"detail": r.message}
	case errors.Is(r, errUnauthorized):
		return object{"error": r.message}
	case strings.HasPrefix(path, "/v1/messages"):
		return object{"type": "error", "error": object{"type": r.kind, "message": r.message}}
	case engine == SGLang || engine == TRTLLM:
		body["object"] = "error"
		return body
	}
	return object{"error": body}
}
