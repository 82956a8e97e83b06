package call

import (
	"cmp"
	"context"
	"io"
	"net"
	"net/http"
	"net/textproto"
	"net/url"
	"strings"
	"time"

	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/call/resume"
	"github.com/kvrouter/kvrouter/internal/openai"
)

// These belong to one hop (RFC 9110, section 7.6.1), or to a framing that the relay does anew.
var hopHeaders = map[string]bool{
	"Connection": true, "Keep-Alive": true, "Proxy-Connection": true, "Proxy-Authenticate": true, "Proxy-Authorization": true,
	"Te": true, "Trailer": true, "Transfer-Encoding": true, "Upgrade": true, "Content-Length": true, RequestIDHeader: true,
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
			if name = textproto.CanonicalMIMEHeaderKey(strings.TrimSpace(name)); name != RequestIDHeader {
				delete(to, name)
			}
		}
	}
}

// CopyResponseHeaders copies those of a worker's headers that are meant for the client.
func CopyResponseHeaders(to, from http.Header) { copyHeaders(to, from, nil) }

// NewRequest returns a request to a worker, with no body yet, that has what may pass of a client's headers.
func (c *Call) NewRequest(ctx context.Context, method, url string, header http.Header) (*http.Request, error) {
	request, err := http.NewRequestWithContext(ctx, method, url, nil)
	if err != nil {
		return nil, err
	}
	copyHeaders(request.Header, header, clientOnlyHeaders)
	c.gate.Tenants.Strip(request.Header)
	request.Header[RequestIDHeader] = []string{c.record.ID}
	return request, nil
}

// Request returns what to send to the worker: the caller's bytes, with the few edits spliced in.
// It starts the attempt's clocks, so the door sends it at once, and defers Stop.
func (a *Attempt) Request() (*http.Request, error) {
	c, v, body := a.call, a.reservation, a.call.request.Body
	target := cmp.Or(c.request.URL, &url.URL{Path: string(body.Endpoint)})
	a.ctx, a.interruption.cancel = context.WithCancelCause(a.client)
	request, err := c.NewRequest(a.ctx, body.Method(), v.URL+v.Addressing.Path(body, target.Path), c.request.Header)
	if err == nil {
		err = a.edit(&a.edits, request.Header)
	}
	if err != nil {
		a.interruption.cancel(nil)
		return nil, err
	}
	pieces := net.Buffers(body.Encode(&a.edits))
	for _, piece := range pieces {
		request.ContentLength += int64(len(piece))
	}
	request.Body, request.URL.RawQuery = io.NopCloser(&pieces), target.RawQuery
	request.Header["Content-Type"] = []string{body.ContentType()}

	a.patience = c.gate.Timeouts.Response
	if body.Stream {
		a.patience = c.gate.Timeouts.FirstEvent
	}
	a.watchdog = time.AfterFunc(a.patience, func() { a.interruption.cancel(errDeadline) })
	a.record.Sent = time.Since(c.record.Start)
	a.interruption.canGoOn = a.canGoOn
	a.allowInterruption()
	v.Sent(&a.interruption)
	return request, nil
}

// edit addresses the request to its worker, and tells the stream what to undo in the answer.
func (a *Attempt) edit(edits *openai.Edits, header http.Header) error {
	c, v, body, s := a.call, a.reservation, a.call.request.Body, &a.stream
	c.record.describe(body, c.plan, v)
	edits.Delete("nvext")
	if !c.tenant.May(access.SetPriority) {
		dropEnginePriority(edits, header)
	}
	if err := v.Addressing.Address(body, v.Target, edits, header); err != nil {
		return err
	}
	if ways := v.Addressing.Resumption(); !c.begun && c.gate.ResumeStreams && c.request.Budget != nil {
		c.transcript = resume.Begin(body, ways, c.request.Budget, edits)
	}
	// A client of a background response needs its id at once.
	s.endpoint, s.transcript, s.begun = body.Endpoint, c.transcript, c.begun || openai.IsSet(body.Field("background"))
	s.mayEnd = body.Endpoint.IsPassed() // its last event is unknown
	if body.Stream && !body.WantsUsage && body.Endpoint.IsCompletion() {
		s.addedUsage = edits.RequestUsage(body)
	}
	if c.record.Name != v.EngineModel {
		s.engineName, s.publicName = openai.Quote(v.EngineModel), openai.Quote(c.record.Name)
	}
	if v.Target.Adapter.Digest != "" || !c.tenant.MayUseAll() {
		s.appendError = c.AppendError
	}
	if body.WantsWorkerID || body.WantsTiming {
		s.addExtraFields = a.addExtraFields
	}
	// A client that names its request may abort it at the engine.
	s.mendsAborts = !openai.IsSet(body.Field("rid")) && !openai.IsSet(body.Field("request_id"))
	if body.Endpoint == openai.Responses {
		s.noteResponse = a.noteResponse
	}
	return nil
}

// dropEnginePriority takes out what reorders the engines' own queues, whatever its value: they differ
// on which sign goes first, and may rank even 0 above a request that has no priority.
func dropEnginePriority(edits *openai.Edits, header http.Header) {
	edits.Delete("priority")
	delete(header, "X-Vllm-Priority")
	delete(header, "X-Override-Priority")
}
