package frontend

import (
	"net/http"

	"github.com/kvrouter/kvrouter/internal/intake"
	"github.com/kvrouter/kvrouter/internal/openai"
)

// readRequest returns a view of the client's body, which its share pays for.
func (x *exchange) readRequest() (*openai.Request, error) {
	if x.client.Method == http.MethodGet {
		return openai.ParseGet(x.endpoint, x.client.URL.Query().Get("model"))
	}
	data, err := x.readBody()
	if err != nil {
		return nil, err
	}
	x.body = data
	return openai.ParseBody(x.endpoint, x.client.Header.Get("Content-Type"), data)
}

func (x *exchange) readBody() ([]byte, error) {
	limits, header := x.server.Limits.body(), x.client.Header
	decode, err := intake.DecoderFor(header["Content-Encoding"])
	if err != nil {
		x.writer.Header().Set("Accept-Encoding", intake.Encodings)
		return nil, err
	}
	if decode == nil {
		return limits.Read(x.client, x.controller, &x.share)
	}
	// The compressed bytes borrow the share of events, of which there are none yet.
	defer x.eventShare.Release()
	compressed, err := limits.Read(x.client, x.controller, &x.eventShare)
	if err != nil {
		return nil, err
	}
	delete(header, "Content-Encoding") // the worker gets it plain
	return decode(limits, compressed, &x.share)
}
