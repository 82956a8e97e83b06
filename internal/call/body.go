package call

import (
	"net"
	"net/http"
	"sync"

	"github.com/kvrouter/kvrouter/internal/openai"
)

// sentBody is a request's body as one worker gets it. It shares the client's memory.
// A transport may go on reading it after the response has come, until it closes it.
type sentBody struct {
	mu     sync.Mutex
	pieces net.Buffers
	closed bool
}

func (b *sentBody) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return 0, http.ErrBodyReadAfterClose
	}
	return b.pieces.Read(p)
}

func (b *sentBody) Close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.pieces, b.closed = nil, true
	return nil
}

// setBody gives a request to a worker the client's body with edits. End closes it, so that the door may reuse the memory.
func (c *Call) setBody(request *http.Request, edits *openai.Edits) {
	body := &sentBody{pieces: c.request.Body.Encode(edits)}
	for _, piece := range body.pieces {
		request.ContentLength += int64(len(piece))
	}
	request.Body, c.sentBodies = body, append(c.sentBodies, body)
	request.Header["Content-Type"] = []string{c.request.Body.ContentType()}
}
