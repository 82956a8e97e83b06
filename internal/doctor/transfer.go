package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// maxPartners is enough to tell whether a failure follows the worker or its partner.
const maxPartners = 2

// A pair is the two workers of a split request.
type pair struct{ prefill, decode *router.WorkerState }

func (p pair) pins() http.Header {
	return http.Header{call.WorkerHeader: {p.decode.ID}, call.PrefillWorkerHeader: {p.prefill.ID}}
}

// pairs lists the ways in which the worker could run one leg of a split.
func (x *examination) pairs() (pairs []pair) {
	self := x.state
	for _, other := range x.Router.Workers() {
		switch {
		case other.Model != self.Model || !other.Healthy:
		case self.CanSendTo(&other.Info):
			pairs = append(pairs, pair{&self, &other})
		case other.CanSendTo(&self.Info):
			pairs = append(pairs, pair{&other, &self})
		}
	}
	// Workers start at different partners, so that an examination of all tries many paths.
	first := int(self.InstanceID % uint64(max(len(pairs), 1)))
	return slices.Concat(pairs[first:], pairs[:first])[:min(len(pairs), maxPartners)]
}

// awaitPairs gives a partner time to join, since a router may have only just started.
func (x *examination) awaitPairs(ctx context.Context) []pair {
	ctx, cancel := context.WithTimeout(ctx, joinWait)
	defer cancel()
	isMissing := func(spec worker.Spec) bool {
		_, joined := x.Router.Worker(spec.ID(spec.URL))
		return !joined
	}
	await(ctx, func() bool { return len(x.pairs()) > 0 || !slices.ContainsFunc(x.Expected(), isMissing) })
	return x.pairs()
}

// checkTransfer splits a new prompt between the worker and a partner. It returns the pins of a pair that works, or nil.
func (x *examination) checkTransfer(ctx context.Context) http.Header {
	splitter, splits := x.dialect.(engine.Splitter)
	if x.state.Role == worker.Both || x.state.Transfer == "" || !splits {
		return nil // the router has named any problem
	}
	result := &pb.Probe{Name: "transfer", Tokens: skipped, Events: skipped, Reuse: skipped}
	x.Probes = append(x.Probes, result)
	pairs := x.awaitPairs(ctx)
	for _, p := range pairs {
		start := time.Now()
		err := x.transfer(ctx, p)
		if err == nil {
			if result.Reuse == failed {
				x.warn("%s", result.Detail)
			}
			result.Reuse = passed
			result.Detail = fmt.Sprintf("%s took the prompt from %s, in %v", p.decode.ID, p.prefill.ID, time.Since(start).Round(time.Millisecond))
			return p.pins()
		}
		if refusal, isOurs := errors.AsType[*apierror.Error](err); isOurs && refusal.Kind.HTTPStatus() == http.StatusBadRequest {
			result.Detail = refusal.Message
			break
		}
		result.Reuse, result.Detail = failed, fmt.Sprintf("the transfer from %s to %s failed: %s", p.prefill.ID, p.decode.ID, wordsOf(err))
	}
	if len(pairs) == 0 {
		result.Detail = fmt.Sprintf("it has role=%s, and no healthy worker of its model and engine can run the other leg", x.state.Role)
	}
	if result.Reuse == failed || !x.state.ServesAlone() {
		x.report(worker.CannotSplit, splitter.SplitAdvice(), "%s", result.Detail)
	} else {
		x.warn("no transfer was tried: %s", result.Detail)
	}
	return nil
}

func (x *examination) transfer(ctx context.Context, p pair) error {
	body, err := openai.Parse(openai.Completions, fmt.Appendf(nil, transferBody, openai.Quote(x.state.Model), openai.Quote(freshText(x.probeWords()))))
	if err != nil {
		return err
	}
	counter, counts := x.dialect.(engine.TransferCounter)
	receiver, before := &engine.Client{URL: p.decode.URL, HTTP: x.HTTP}, 0.0
	if counts {
		before, counts = counter.Transfers(ctx, receiver)
	}
	if _, err := x.sender.send(ctx, call.Request{Body: body, Header: p.pins()}); err != nil || !counts {
		return err
	}
	// An engine can be told to compute the prompt itself if a transfer fails.
	ctx, cancel := context.WithTimeout(ctx, eventWait)
	defer cancel()
	if !await(ctx, func() bool { after, _ := counter.Transfers(ctx, receiver); return after > before }) {
		return errors.New("the request was answered, but the decode worker has counted no transfer")
	}
	return nil
}

// onlyReceives is true of a worker that never computes a prompt, and so needs no cache of them.
func (x *examination) onlyReceives() bool {
	return x.state.Role == worker.Decode && !x.state.ServesAlone()
}
