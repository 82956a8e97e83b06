package router

import (
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// planSplit says whether a request may be split, and among which prefill workers.
func (p *Plan) planSplit(given *Request, mode scheduler.SplitMode) error {
	m, request := p.model, &p.request
	request.AnyRole = given.Body != nil && !given.Body.Endpoint.RunsModel()
	m.mu.RLock()
	defer m.mu.RUnlock()
	if request.AnyRole || (!m.pool.HasRoles() && given.PrefillPin == "") {
		return nil
	}
	if given.Body != nil && given.PrefillPin == "" && given.Body.IsLeg() {
		request.AnyRole = true
		return nil
	}
	if given.PrefillPin == "" && given.Pin == "" && len(given.Workers) > 0 {
		keepLegsAmong(pool.NewIDs(given.Workers...), m.pool.Workers(), request)
	}
	obstacle := p.obstacle(given, mode)
	if obstacle == "" && !request.AnyRole {
		request.Split = mode
	}
	if obstacle != "" && !request.AnyRole && m.pool.HasRoles() && !m.anyServesAlone() {
		return apierror.Invalid("", "this model's workers serve only split requests, and %s rules a split out", obstacle)
	}
	if given.PrefillPin == "" {
		return nil
	}
	id := m.pinnedID(given.PrefillPin)
	switch sender := m.members[id]; {
	case sender == nil:
		return apierror.New(apierror.NotFound, "worker_not_found", "model %q has no worker %.300q", m.name, given.PrefillPin)
	case request.Pinned && request.Workers[0] == id: // a query names one worker twice for a request that is not split
		request.Split = scheduler.SplitNever
		return nil
	case obstacle != "":
		return apierror.Invalid("nvext.prefill_worker_id", "a prefill worker is named, but %s rules a split out", obstacle)
	case sender.Status.Role != worker.Prefill:
		return apierror.Invalid("nvext.prefill_worker_id", "worker %s has no role=prefill, so it can only be named to decode too", id)
	}
	request.PrefillWorker = id
	return nil
}

// anyServesAlone needs the model's lock.
func (m *model) anyServesAlone() bool {
	for w := range m.pool.Representatives {
		if w.Status.ServesAlone() {
			return true
		}
	}
	return false
}

// obstacle names what keeps the request from being split, or is empty. It needs the model's lock.
func (p *Plan) obstacle(given *Request, mode scheduler.SplitMode) string {
	switch {
	case mode == scheduler.SplitNever:
		return "the router's --split never"
	case given.Body == nil:
		return ""
	case !given.Body.Endpoint.Generates():
		return "the route " + string(given.Body.Endpoint)
	case given.Body.IsLeg():
		return "its naming another worker itself"
	case p.Batch:
		return "a batch of prompts"
	}
	var asked engine.Splitter
	for w := range p.model.pool.Representatives {
		splitter, splits := w.Addressing.(engine.Splitter)
		if !splits || splitter == asked || w.Status.Role == worker.Both {
			continue
		}
		asked = splitter
		if obstacle := splitter.Obstacle(given.Body); obstacle != "" {
			return obstacle
		}
	}
	return ""
}

// keepLegsAmong holds a caller's choice of workers for both legs. One that names a single role pairs the workers itself.
func keepLegsAmong(ids pool.IDs, workers []*pool.Worker, request *pool.Request) {
	var senders, others int
	var otherSenders []string
	for _, w := range workers {
		switch asked := ids.Has(w.Status.ID); {
		case w.Status.Role != worker.Prefill && asked:
			others++
		case asked:
			senders++
		case w.Status.Role == worker.Prefill:
			otherSenders = append(otherSenders, w.Status.ID)
		}
	}
	request.Exclude, request.AnyRole = request.Exclude.With(otherSenders...), senders == 0 || others == 0
}

// newPrefillLeg makes the second reservation of a split that has just been booked. It needs the model's lock.
func (v *Reservation) newPrefillLeg(m *model, booked *pool.Reservation) *Reservation {
	leg := &Reservation{router: v.router, request: v.request, version: v.version, scope: v.scope, external: v.external, result: v.result}
	leg.attempt, leg.decoder = new(*v.attempt), v.member
	leg.attempt.Prefill, leg.attempt.Pinned = true, v.request.PrefillWorker != "" && !v.Trial
	// A prefill leg that is served says nothing of the workers that failed to answer.
	leg.attempt.Earlier = slices.DeleteFunc(slices.Clone(v.attempt.Earlier), func(a *monitor.Attempt) bool { return !a.Prefill })
	leg.Trial = v.Trial && v.request.PrefillWorker != ""
	v.Trial = v.Trial && !leg.Trial
	leg.attempt.Trial, v.attempt.Trial = leg.Trial, v.Trial
	leg.join(m, booked)
	leg.result.Reservation = booked
	return leg
}

// mayAwaitDecodeLeg is true of a prefill leg that can be idle with good reason: SGLang starts it only once
// the decode worker has room for its KV. It needs the model's lock.
func (v *Reservation) mayAwaitDecodeLeg(now time.Time) bool {
	const longestWait = 30 * time.Second
	d := v.decoder
	if d == nil || v.member.Status.ServesAlone() || v.member.Health != pool.Healthy || now.Sub(v.result.Booked) > longestWait {
		return false
	}
	return len(d.sent) > 1 || slices.ContainsFunc(d.Ranks, func(rank *pool.Rank) bool { return rank.Load().PeerRequests() > 0 })
}

// NoteTransfer says whether the KV of a split request came across.
func (v *Reservation) NoteTransfer(arrived bool) {
	v.member.model.locked(func() {
		for _, w := range []*member{v.PrefillLeg.member, v.member} {
			w.monitor.Transferred(v.router.now(), arrived)
			w.act()
		}
	})
}

// PromptLeg is the decision whose worker runs the prompt, and whose cached tokens the engine reports.
func (d *Decision) PromptLeg() *pool.Decision {
	if d.Prefill != nil {
		return d.Prefill
	}
	return &d.Decision
}
