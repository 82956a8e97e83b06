package call

import (
	"context"
	"errors"
	"net/http"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
)

// A Gateway is a proxy that has asked where to send a request. It sends only one, so any later attempt goes to its worker directly.
type Gateway interface {
	// Subset returns the test for the workers that may be used, or nil for all.
	Subset() func(workerURL string) bool
	// Transport has the gateway send the request.
	Transport() http.RoundTripper
	// Refused reports whether a response is the gateway's own, and not a worker's.
	Refused(*http.Response) bool
	// Diverted returns where the response came from, and the test for a worker there. Both are zero unless that is not where it was sent.
	Diverted() (endpoint string, isAt func(workerURL string) bool)
}

type gatewayKey struct{}

// WithGateway returns the context for a request that came through a gateway.
func WithGateway(ctx context.Context, gateway Gateway) context.Context {
	return context.WithValue(ctx, gatewayKey{}, gateway)
}

// Via is a gateway's part in one call. It is nil for a call that has no gateway.
type Via struct {
	gateway Gateway
	subset  func(workerURL string) bool
	used    bool
	carried *Attempt
}

// ViaOf takes a request's context.
func ViaOf(ctx context.Context) *Via {
	gateway, ok := ctx.Value(gatewayKey{}).(Gateway)
	if !ok {
		return nil
	}
	return &Via{gateway: gateway, subset: gateway.Subset()}
}

// RoundTrip sends a request that the client waits for: through the gateway if that has yet to send one, and else directly.
// The attempt is nil for a request that books nothing. Its Decision may be another afterwards.
func (v *Via) RoundTrip(request *http.Request, direct http.RoundTripper, a *Attempt) (*http.Response, error) {
	if v == nil || v.used {
		return direct.RoundTrip(request)
	}
	if v.subset != nil && !v.subset(request.URL.String()) {
		return nil, errors.New("the worker is not in the gateway's subset of endpoints")
	}
	v.used, v.carried = true, a
	response, err := v.gateway.Transport().RoundTrip(request)
	if err != nil || a == nil {
		return response, err
	}
	if v.gateway.Refused(response) {
		// No worker is to blame, and a retry would get round the gateway's policy.
		a.reservation.Finish(monitor.Abandoned, openai.Usage{})
		a.split.excuseTransfer()
		a.call.retry.failures = maxFailures
	} else if endpoint, isAt := v.gateway.Diverted(); isAt != nil {
		a.follow(endpoint, isAt)
	}
	return response, nil
}

// isCarried reports whether the gateway sends the attempt, which the router then cannot take off its worker.
func (a *Attempt) isCarried() bool {
	v := a.call.request.Via
	return v != nil && (!v.used || v.carried == a)
}

// follow moves an attempt's load to where the gateway sent it. That is known too late to time the worker, or to judge it.
func (a *Attempt) follow(endpoint string, isAt func(workerURL string) bool) {
	c, picked := a.call, a.reservation
	c.gate.Log.Warn("the gateway did not use the worker that was picked; if this lasts, its pool and the router's workers differ",
		zap.String("request_id", c.record.ID), zap.String("worker", picked.Worker), zap.String("served_by", endpoint))
	picked.Finish(monitor.Abandoned, openai.Usage{})
	v := a.bookAt(isAt)
	if v == nil {
		v = picked
		v.Worker, v.URL, v.InstanceID = endpoint, "http://"+endpoint, 0
	}
	// The worker may have cached this very prompt by now, so the prediction is the one from before it was sent.
	v.CachedTokens, v.MirroredTokens, v.ForkedTokens = 0, 0, 0
	v.Candidates, v.AvailableTokens, v.Prefill, v.PrefillLeg = picked.Candidates, picked.AvailableTokens, picked.Prefill, picked.PrefillLeg
	a.split.excuseTransfer()
	for _, offer := range v.Candidates {
		if offer.Worker == v.Worker && offer.Rank == v.Rank {
			v.CachedTokens = offer.CachedTokens
		}
	}
	a.reservation, a.record.Worker, a.record.Rank, a.record.Trial = v, v.Worker, v.Rank, false
	c.record.describe(c.request.Body, c.plan, a.reservation)
}

// bookAt returns nil if the router has no worker there that could serve.
func (a *Attempt) bookAt(isAt func(workerURL string) bool) *router.Reservation {
	c := a.call
	for _, w := range c.gate.Router.Workers() {
		if !isAt(w.URL) {
			continue
		}
		request := c.routed
		request.Pin, request.PinRank, request.PrefillPin, request.PrefillPinRank, request.Subset = w.ID, nil, "", nil, nil
		if sent := a.reservation.Target; sent.Ranks > 1 && sent.Rank < w.Ranks { // the request names that rank
			request.PinRank = &sent.Rank
		}
		plan, err := c.gate.Router.Plan(a.client, request)
		if err != nil {
			return nil
		}
		served, _ := c.gate.Router.Book(a.client, plan, router.Leg{External: true, Whole: true})
		return served
	}
	return nil
}
