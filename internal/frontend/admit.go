package frontend

import (
	"errors"
	"io"
	"net/http"
	"os"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
)

func (x *exchange) serveInference() error {
	leave, err := x.tenant.Enter()
	if err != nil {
		return err
	}
	defer leave()
	data, err := x.readBody()
	if err != nil {
		return err
	}
	if x.body, err = openai.Parse(x.record.Endpoint, data); err != nil {
		return err
	}
	request, err := x.routerRequest()
	if err != nil {
		return err
	}
	if x.body.QueryOnly {
		return x.answerQuery(request)
	}
	reservation, err := x.server.Router.Route(x.client.Context(), request)
	if err != nil {
		return err
	}
	return x.relay(reservation)
}

// readBody reads the body into one buffer, within the limits. It takes memory only
// as bytes arrive, so a client cannot hold the budget by announcing a length.
func (x *exchange) readBody() ([]byte, error) {
	const firstPiece = 1 << 20
	limit, announced := x.server.Limits.BodyBytes, x.client.ContentLength
	tooLarge := func() error {
		return openai.Refuse(http.StatusRequestEntityTooLarge, "body_too_large", "the request body is larger than the limit of %d bytes", limit)
	}
	if announced > limit {
		return nil, tooLarge()
	}
	if encoding := x.client.Header.Get("Content-Encoding"); encoding != "" && encoding != "identity" {
		return nil, openai.Refuse(http.StatusUnsupportedMediaType, "unsupported_encoding", "a compressed request body is not accepted; send plain JSON")
	}
	var data []byte
	for int64(len(data)) != announced {
		if len(data) == cap(data) {
			size := min(max(4*int64(len(data)), 16<<10), limit+1)
			if announced >= 0 && (len(data) > 0 || announced <= firstPiece) {
				size = announced
			} else if announced >= 0 {
				size = firstPiece
			}
			if err := x.hold(size); err != nil {
				return nil, err
			}
			data = append(make([]byte, 0, size), data...)
		}
		_ = x.controller.SetReadDeadline(time.Now().Add(x.server.Limits.SlowClient)) // fails only once the connection has
		n, err := x.client.Body.Read(data[len(data):cap(data)])
		if data = data[:len(data)+n]; int64(len(data)) > limit {
			return nil, tooLarge()
		}
		if errors.Is(err, io.EOF) {
			break
		}
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return nil, openai.Refuse(http.StatusRequestTimeout, "body_timeout", "the request body stopped arriving for %v", x.server.Limits.SlowClient)
		}
		if err != nil {
			return nil, openai.Invalid("", "the request body could not be read: %v", err)
		}
	}
	// Left in place, the deadline would end the request while it waits for its answer.
	_ = x.controller.SetReadDeadline(time.Time{})
	return data, nil
}

// hold raises the request's share of the byte budget to size.
func (x *exchange) hold(size int64) error {
	s, more := x.server, size-x.heldBytes
	if s.bytesInFlight.Add(more) > s.Limits.BytesInFlight {
		s.bytesInFlight.Add(-more)
		return openai.Overloaded("too_many_bytes", "the router already holds its limit of %d bytes of request bodies", s.Limits.BytesInFlight)
	}
	x.heldBytes = size
	return nil
}
