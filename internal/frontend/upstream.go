package frontend

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/textproto"
	"strings"
	"sync"

	"github.com/kvrouter/kvrouter/internal/openai"
)

// These belong to one hop (RFC 9110, section 7.6.1), or to a framing that the relay does anew.
var hopHeaders = map[string]bool{
	"Connection": true, "Keep-Alive": true, "Proxy-Connection": true, "Proxy-Authenticate": true, "Proxy-Authorization": true,
	"Te": true, "Trailer": true, "Transfer-Encoding": true, "Upgrade": true, "Content-Length": true, requestIDHeader: true,
}

// These stop here too: the relay must be able to read the answer, and a client cannot vouch for its own address.
var clientOnlyHeaders = map[string]bool{
	"Accept-Encoding": true, "Expect": true,
	"Forwarded": true, "X-Forwarded-For": true, "X-Forwarded-Host": true, "X-Forwarded-Proto": true,
}

func copyHeaders(to, from http.Header, except map[string]bool) {
	for name, values := range from {
		if !hopHeaders[name] && !except[name] && !strings.HasPrefix(name, "X-Kvrouter-") {
			to[name] = values
		}
	}
	for _, list := range from["Connection"] {
		for name := range strings.SplitSeq(list, ",") {
			if name = textproto.CanonicalMIMEHeaderKey(strings.TrimSpace(name)); name != requestIDHeader {
				delete(to, name)
			}
		}
	}
}

func (x *exchange) copyResponseHeaders(from http.Header) { copyHeaders(x.writer.Header(), from, nil) }

// upstreamRequest returns the client's request as it goes to url, without its body.
func (x *exchange) upstreamRequest(ctx context.Context, url string) (*http.Request, error) {
	request, err := http.NewRequestWithContext(ctx, x.client.Method, url, nil)
	if err != nil {
		return nil, err
	}
	request.URL.RawQuery = x.client.URL.RawQuery
	copyHeaders(request.Header, x.client.Header, clientOnlyHeaders)
	x.server.Tenants.Strip(request.Header)
	request.Header[requestIDHeader] = []string{x.record.ID}
	return request, nil
}

// inferenceRequest returns the request for the reserved worker: the client's bytes with the few edits spliced in.
// It reports whether it asked for usage that the client did not.
func (x *exchange) inferenceRequest(ctx context.Context) (request *http.Request, addedUsage bool, err error) {
	v, body := x.reservation, x.body
	if request, err = x.upstreamRequest(ctx, v.URL+x.client.URL.Path); err != nil {
		return nil, false, err
	}
	var edits openai.Edits
	edits.Delete("nvext")
	x.dropEnginePriority(&edits, request.Header)
	if err = v.Addressing.Address(body, v.Target, &edits, request.Header); err != nil {
		return nil, false, err
	}
	if body.Stream && !body.WantsUsage && body.Endpoint.IsCompletion() {
		addedUsage = edits.RequestUsage(body)
	}
	pieces := net.Buffers(body.Splice(&edits))
	for _, piece := range pieces {
		request.ContentLength += int64(len(piece))
	}
	request.Body = io.NopCloser(&pieces)
	// The body is JSON whatever the client called it, and engines refuse curl's default type.
	request.Header["Content-Type"] = []string{"application/json"}
	return request, addedUsage, nil
}

const bufferBytes = 16 << 10

var buffers = sync.Pool{New: func() any { return new(make([]byte, 0, bufferBytes)) }}

func takeBuffer() *[]byte { return buffers.Get().(*[]byte) }

func giveBack(buffer *[]byte) {
	if cap(*buffer) <= 16*bufferBytes {
		*buffer = (*buffer)[:0]
		buffers.Put(buffer)
	}
}
