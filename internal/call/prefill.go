package call

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
)

const (
	// maxPrefillReply has room for the ids of a prompt of millions of tokens.
	maxPrefillReply = 32 << 20
	releaseTimeout  = 10 * time.Second
)

var (
	errPrefillFailed = errors.New("the prefill leg failed")
	errDecodeEnded   = errors.New("the decode leg ended")
)

// A prefillLeg is one call to a prefill worker. No client sees its reply, so no door sends it.
type prefillLeg struct {
	call        *Call
	reservation *router.Reservation
	request     *http.Request
	span        step
	transport   http.RoundTripper
	client      context.Context
	cancel      context.CancelCauseFunc
	mayLeave    bool
	done        chan struct{} // nil until it is sent

	needless atomic.Bool // the decode worker has the KV
	left     atomic.Bool // the router took it off its worker

	// run sets these, and closes done.
	record        AttemptRecord
	reply         *Reply
	usage         openai.Usage
	failure       error
	worthRetrying bool
}

func (l *prefillLeg) prepare(ctx context.Context, edits *openai.Edits) (err error) {
	c := l.call
	l.client = ctx
	ctx, l.cancel = context.WithCancelCause(ctx)
	l.request, err = c.address(ctx, l.reservation, edits)
	if err != nil {
		return err
	}
	c.setBody(l.request, edits)
	l.transport, l.mayLeave = c.gate.Workers, c.mayRetry()
	if len(c.record.Attempts) > 0 {
		l.transport = c.gate.Fresh
	}
	return nil
}

// CanLeave implements router.Holder.
func (l *prefillLeg) CanLeave() bool { return l.mayLeave && !l.needless.Load() }

// Leave implements router.Holder.
func (l *prefillLeg) Leave(cause error) {
	l.left.Store(true)
	l.cancel(cause)
}

func (l *prefillLeg) start() {
	l.done, l.record.Sent = make(chan struct{}), time.Since(l.call.record.Start)
	l.span = l.call.spans.startLeg(l.reservation, l.request, "prefill")
	l.reservation.Sent(l)
}

// run makes the exchange and ends the reservation. It may have a goroutine of its own, so it changes nothing of the call.
func (l *prefillLeg) run() {
	defer close(l.done)
	c, v := l.call, l.reservation
	watchdog := time.AfterFunc(c.gate.Timeouts.FirstEvent, func() { l.cancel(errDeadline) })
	defer watchdog.Stop()
	verdict := l.judge(l.exchange())
	l.record.Verdict, l.record.Ended = verdict, time.Since(c.record.Start)
	l.span.endLeg(&l.record, c.record.Start)
	if verdict == monitor.Served || l.needless.Load() {
		v.FirstToken()
	} else if errors.Is(l.failure, errDecodeEnded) || (verdict == monitor.Abandoned && !v.Target.Worker.ServesAlone()) {
		verdict = monitor.Moved // its silence was a wait for the other leg
	}
	evidence := l.usage
	if l.record.Resumed { // its prompt was not the one that was predicted
		evidence = openai.Usage{}
	}
	l.worthRetrying = v.Finish(c.asEvidence(verdict, evidence))
}

func (l *prefillLeg) exchange() error {
	response, err := l.transport.RoundTrip(l.request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, maxPrefillReply))
	l.reply = &Reply{Status: response.StatusCode, Header: response.Header, Body: body}
	return err
}

func (l *prefillLeg) judge(err error) (verdict monitor.Verdict) {
	c, cause := l.call, context.Cause(l.request.Context())
	switch {
	case err != nil && (errors.Is(cause, errDecodeEnded) || l.client.Err() != nil):
		l.failure = cause
		return monitor.Abandoned
	case err != nil:
		err = cmp.Or(cause, err)
		verdict, l.failure = explain(err, l.record.Worker, c.gate.Timeouts.FirstEvent)
		c.logFailure(verdict, l.record.Worker, err)
		return verdict
	}
	l.record.Status, verdict = l.reply.Status, monitor.JudgeStatus(l.reply.Status)
	switch {
	case verdict != monitor.Served:
		l.failure = l.reply
		l.reservation.NoteError(l.reply.Status, l.reply.Body)
	case openai.IsAborted(l.reply.Body):
		_, l.failure = explain(errAborted, l.record.Worker, 0)
		return monitor.Failed
	default:
		l.usage.Read(l.reply.Body)
		l.usage.Output = 0 // its one token says nothing of how long answers are
	}
	return verdict
}

// stop returns once the leg has ended. With patiently, its reply is due at any moment.
func (l *prefillLeg) stop(patiently bool) {
	if l.done != nil && patiently {
		select {
		case <-l.done:
		case <-time.After(prefillGrace):
		}
	}
	if l.cancel != nil {
		l.cancel(errDecodeEnded)
	}
	if l.done != nil {
		<-l.done
	}
	l.reservation.Finish(monitor.Abandoned, openai.Usage{})
	l.request = nil
}

// free has a worker tell a prefill worker to free the KV that no decode leg will read. If that fails, the KV's lease runs out.
func (c *Call) free(release []byte, v *router.Reservation) {
	ctx, cancel := context.WithTimeout(context.Background(), releaseTimeout)
	request, err := c.NewRequest(ctx, http.MethodPost, v.URL+string(openai.Completions), c.request.Header)
	if err != nil {
		cancel()
		return
	}
	engine.SetRank(request.Header, v.Target)
	request.Header.Set("Content-Type", "application/json")
	request.Body, request.ContentLength = io.NopCloser(bytes.NewReader(release)), int64(len(release))
	gate := c.gate
	go func() {
		defer cancel()
		response, err := gate.Fresh.RoundTrip(request)
		if err != nil {
			gate.Log.Debug("a prefill worker's KV was not freed", zap.Error(err))
			return
		}
		_ = response.Body.Close() // only the sending matters
	}()
}
