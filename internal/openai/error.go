package openai

import (
	"errors"
	"fmt"
	"net/http"
	"time"
)

// Error is a refusal that a client can be shown. Its message never holds a prompt or a salt.
type Error struct {
	Status     int    // HTTP
	Code       string // for programs; may be empty
	Param      string // the field at fault; may be empty
	Message    string
	RetryAfter time.Duration // 0 if retrying is not advised
}

func (e *Error) Error() string { return e.Message }

// Refuse returns an error with a status and a code.
func Refuse(status int, code, format string, args ...any) *Error {
	return &Error{Status: status, Code: code, Message: fmt.Sprintf(format, args...)}
}

// Invalid returns a 400 that blames one field, or the whole body if param is empty.
func Invalid(param, format string, args ...any) *Error {
	return &Error{Status: http.StatusBadRequest, Param: param, Message: fmt.Sprintf(format, args...)}
}

// Overloaded returns a 429 that asks the client to come back.
func Overloaded(code, format string, args ...any) *Error {
	refusal := Refuse(http.StatusTooManyRequests, code, format, args...)
	refusal.RetryAfter = time.Second
	return refusal
}

// AsError finds the *Error in err, or wraps err as an internal one.
func AsError(err error) *Error {
	if refusal, ok := errors.AsType[*Error](err); ok {
		return refusal
	}
	return Refuse(http.StatusInternalServerError, "internal_error", "%v", err)
}

// Body returns the error in the shape of the endpoint's own API.
func (e *Error) Body(endpoint Endpoint) []byte {
	if endpoint.isAnthropic() {
		return fmt.Appendf(nil, `{"type":"error","error":{"type":"%s","message":%s}}`, e.anthropicType(), Quote(e.Message))
	}
	return fmt.Appendf(nil, `{"error":%s}`, e.object())
}

// Event returns the error as the last event of the endpoint's stream.
func (e *Error) Event(endpoint Endpoint) []byte {
	switch {
	case endpoint.isAnthropic():
		return fmt.Appendf(nil, "event: error\ndata: %s\n\n", e.Body(endpoint))
	case endpoint == Responses:
		// The flat fields are the API's; the SDKs raise only on the nested object.
		return fmt.Appendf(nil, "event: error\ndata: {\"type\":\"error\",\"code\":%s,\"message\":%s,\"param\":%s,\"error\":%s}\n\n",
			quoteOrNull(e.Code), Quote(e.Message), quoteOrNull(e.Param), e.object())
	}
	return fmt.Appendf(nil, "data: %s\n\n", e.Body(endpoint))
}

func (e *Error) object() []byte {
	kind := "invalid_request_error"
	switch {
	case e.Status >= http.StatusInternalServerError:
		kind = "server_error"
	case e.Status == http.StatusTooManyRequests:
		kind = "rate_limit_error"
	}
	return fmt.Appendf(nil, `{"message":%s,"type":"%s","param":%s,"code":%s}`,
		Quote(e.Message), kind, quoteOrNull(e.Param), quoteOrNull(e.Code))
}

func (e *Error) anthropicType() string {
	switch e.Status {
	case http.StatusUnauthorized:
		return "authentication_error"
	case http.StatusForbidden:
		return "permission_error"
	case http.StatusNotFound:
		return "not_found_error"
	case http.StatusRequestEntityTooLarge:
		return "request_too_large"
	case http.StatusTooManyRequests:
		return "rate_limit_error"
	}
	if e.Status >= http.StatusInternalServerError {
		return "api_error"
	}
	return "invalid_request_error"
}

func quoteOrNull(text string) []byte {
	if text == "" {
		return []byte("null")
	}
	return Quote(text)
}
