package frontend

import (
	"cmp"
	"errors"
	"net/http"
	"strconv"
	"strings"
	"sync"

	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
)

func (x *exchange) serveInference() error {
	if err := x.call.Enter(); err != nil {
		return err
	}
	if err := x.payForDecoded(x.headerBytes()); err != nil {
		return err
	}
	body, err := x.readRequest()
	if err != nil {
		return err
	}
	request := call.Request{Body: body, Header: x.client.Header, URL: x.client.URL, Via: x.via, Budget: &x.extraShare, PayForPlan: x.payForDecoded}
	if err := x.call.Admit(request); err != nil {
		return err
	}
	if err := x.payForDecoded(body.ListBytes()); err != nil { // before they are decoded
		return err
	}
	if body.QueryOnly {
		return x.call.PublicError(x.answerQuery(body))
	}
	if body.InBackground() {
		if err := x.takeFollower(); err != nil {
			return err
		}
	}
	// What a passed route streams need not be events.
	return x.call.PublicError(x.relay(body.Stream && !x.endpoint.IsPassed()))
}

// relay makes the call's attempts until the client has its answer, or has gone.
func (x *exchange) relay(streamed bool) error {
	if streamed {
		x.startKeepalive()
		defer x.keepalive.stop()
	}
	for transport := x.server.Workers; ; transport = x.server.Fresh {
		a, err := x.call.Next(x.client.Context())
		if reply, ok := errors.AsType[*call.Reply](err); ok {
			x.passOnLast(reply)
			return nil
		}
		if err != nil {
			return err
		}
		request, err := a.Request()
		if err != nil {
			return err
		}
		if x.send(a, request, transport, streamed) {
			return nil
		}
	}
}

// passOnLast sends a worker's reply, in the only form that is left if the response has become a stream meanwhile.
func (x *exchange) passOnLast(reply *call.Reply) {
	x.keepalive.stop()
	x.decision = cmp.Or(reply.From, x.decision)
	switch {
	case reply.IsEvents:
		if reply.From == nil { // a prefill worker's events are an answer that its first token ended
			x.code = "worker_error"
		}
		x.sendEvents(reply.Header, reply.Body)
	case x.status != 0:
		x.refuse(apierror.New(apierror.KindOf(reply.Status), "worker_error", "%.4096s", openai.ErrorMessage(reply.Body)))
	default:
		x.passOn(reply)
	}
}

func (x *exchange) send(a *call.Attempt, request *http.Request, transport http.RoundTripper, streamed bool) (final bool) {
	defer a.Stop()
	response, err := x.via.RoundTrip(request, transport, a)
	x.decision = a.Decision()
	if err != nil {
		return a.Close(err, nil)
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusOK && isEventStream(response.Header, streamed) {
		return x.relayStream(a, response)
	}
	return x.relayAnswer(a, response)
}

func isEventStream(header http.Header, asked bool) bool {
	kind := header.Get("Content-Type")
	return header.Get("Content-Encoding") == "" &&
		(strings.HasPrefix(kind, "text/event-stream") || (asked && !strings.Contains(kind, "json")))
}

// relayStream sends whole events as they come, all that arrived together in one write.
func (x *exchange) relayStream(a *call.Attempt, response *http.Response) (final bool) {
	defer x.eventShare.Release()
	// A stream spends its life waiting for a few bytes, so it holds no more than its reads have needed.
	for chunk := make([]byte, firstReadBytes); ; {
		n, readErr := response.Body.Read(chunk)
		out := takeBuffer()
		events, err := a.Feed(*out, chunk[:n], readErr)
		if len(events) > 0 {
			x.keepalive.stop()
			if !x.sendEvents(response.Header, events) {
				return true
			}
			x.startKeepalive()
		}
		giveBack(out)
		if n == len(chunk) && n < bufferBytes {
			chunk = make([]byte, 4*n)
		}
		if err == nil {
			err = x.payForEvent(a.Pending(), a.Pause)
		}
		if err != nil {
			return a.Close(err, response.Header)
		}
		a.Listen()
	}
}

// sendEvents reports whether the client is still there.
func (x *exchange) sendEvents(header http.Header, events []byte) bool {
	if x.status == 0 {
		x.writer.Header().Set("X-Accel-Buffering", "no") // or nginx in front of us holds the stream back
		x.commitWorker(http.StatusOK, header)
	}
	if x.endpoint == openai.Responses {
		if next, ok := openai.NextSequence(events); ok {
			x.sequence = next
		}
	}
	return x.write(events) == nil && x.flush() == nil
}

func (x *exchange) commitWorker(status int, header http.Header) {
	if x.server.CORS != nil {
		overruleCORS(header, x.writer.Header())
	}
	if x.api().IsAnthropic() {
		delete(header, anthropicIDHeader)
	}
	call.CopyResponseHeaders(x.writer.Header(), header)
	if x.decision != nil {
		x.describeChoice(x.decision)
	}
	x.commit(status)
}

func (x *exchange) describeChoice(decision *router.Decision) {
	header := x.writer.Header()
	header[call.WorkerHeader] = []string{decision.Worker}
	if x.call.Tenant().May(access.SeeCache) {
		header[cachedHeader] = []string{strconv.Itoa(decision.PredictedTokens())}
	}
}

const firstReadBytes, bufferBytes = 1 << 10, 16 << 10

var buffers = sync.Pool{New: func() any { return new(make([]byte, 0, bufferBytes)) }}

// takeBuffer returns an empty buffer. What outgrows it is left to the garbage collector.
func takeBuffer() *[]byte { return buffers.Get().(*[]byte) }

func giveBack(buffer *[]byte) { buffers.Put(buffer) }
