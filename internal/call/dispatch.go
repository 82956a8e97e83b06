package call

import (
	"cmp"
	"context"
	"net/http"
	"net/textproto"
	"net/url"
	"strings"
	"time"

	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/call/resume"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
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

// roomHeaders are those that SGLang can be told to prefer to the room in the body.
var roomHeaders = []string{
	"X-Override-Bootstrap-Host", "X-Override-Bootstrap-Port", "X-Override-Bootstrap-Room", "X-Override-Disagg-Prefill-Dp-Rank",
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
	a.ctx, a.interruption.cancel = context.WithCancelCause(a.client)
	c.record.describe(body, c.plan, v)
	request, err := c.address(a.ctx, v, &a.edits)
	if err != nil {
		a.interruption.cancel(nil)
		return nil, err
	}
	a.edit(&a.edits)
	c.setBody(request, &a.edits)

	a.patience = c.gate.Timeouts.Response
	if body.Stream {
		a.patience = c.gate.Timeouts.FirstEvent
	}
	a.watchdog = time.AfterFunc(a.patience, func() { a.interruption.cancel(errDeadline) })
	c.spans.startAttempt(a, request)
	a.record.Sent = time.Since(c.record.Start)
	a.interruption.canGoOn = a.canGoOn
	a.allowInterruption()
	v.Sent(&a.interruption)
	a.split.sent()
	return request, nil
}

// address returns a request to a reservation's worker, with no body yet, and adds the edits that every leg needs.
func (c *Call) address(ctx context.Context, v *router.Reservation, edits *openai.Edits) (*http.Request, error) {
	body := c.request.Body
	target := cmp.Or(c.request.URL, &url.URL{Path: string(body.Endpoint)})
	request, err := c.NewRequest(ctx, body.Method(), v.URL+v.Addressing.Path(body, target.Path), c.request.Header)
	if err != nil {
		return nil, err
	}
	if c.attempt.split != nil {
		for _, name := range roomHeaders {
			delete(request.Header, name)
		}
	}
	request.URL.RawQuery = target.RawQuery
	if body.Method() == http.MethodGet && body.Model != "" { // its model is in the query, where an engine reads the last of several
		if query := target.Query(); len(query["model"]) > 1 || body.Model != v.EngineModel {
			query.Set("model", v.EngineModel)
			request.URL.RawQuery = query.Encode()
		}
	}
	edits.Delete("nvext")
	if !c.tenant.May(access.SetPriority) {
		dropEnginePriority(edits, request.Header)
	}
	return request, v.Addressing.Address(body, v.Target, edits, request.Header)
}

// edit adds what the answering worker alone needs, and tells the stream what to undo in the answer.
func (a *Attempt) edit(edits *openai.Edits) {
	c, v, body, s := a.call, a.reservation, a.call.request.Body, &a.stream
	v.AddressPull(edits)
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
}

// dropEnginePriority takes out what reorders the engines' own queues, whatever its value: they differ
// on which sign goes first, and may rank even 0 above a request that has no priority.
func dropEnginePriority(edits *openai.Edits, header http.Header) {
	edits.Delete("priority")
	delete(header, "X-Vllm-Priority")
	delete(header, "X-Override-Priority")
}
