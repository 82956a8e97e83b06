package call

import (
	"net/http"

	"github.com/kvrouter/kvrouter/internal/router/monitor"
)

// IsCut reports whether the answer failed after the client had been sent the status 200.
func (r *Record) IsCut() bool { return r.Status == http.StatusOK && r.Code != "" }

// FinalStatus is Status, but for an answer that was cut: that counts with the status that its error would have had.
func (r *Record) FinalStatus() int {
	if !r.IsCut() {
		return r.Status
	}
	if len(r.Attempts) == 0 {
		return http.StatusServiceUnavailable
	}
	switch last := r.Attempts[len(r.Attempts)-1]; {
	case last.Status >= http.StatusBadRequest && !last.Resumed:
		return last.Status
	case last.Verdict == monitor.Silent:
		return http.StatusGatewayTimeout
	}
	return http.StatusBadGateway
}
