package router

import (
	"context"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/router/tokens"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Leg is how one booking of a plan is to be made.
type Leg struct {
	Avoid   []string // workers to use only if there is no other
	Exclude []string // workers not to use at all
	Queue   bool     // it may wait for its turn
	// ReturnTo is the one worker to use, even though it is draining. The request is not moved off it again.
	ReturnTo string
	// QueuePinned says that the plan's pin is not the client's own, and so does not skip the queue.
	QueuePinned bool
	// External says that the caller talks to the worker, so nothing is learned from how that goes.
	External bool
	// Earlier are the failed attempts at the same request, whose workers are to blame if this one does better.
	Earlier []*Reservation
	// MayBeTrial says that it can be retried, and so may try whether an ejected worker has recovered.
	MayBeTrial bool
	Whole      bool // it must not be split
	MayPull    bool // its holder calls AddressPull and EndPull
}

// A Reservation is a request booked on a worker. Its holder must call Finish. FirstToken and
// Finish may be called from any goroutine; the rest is for the holder alone.
type Reservation struct {
	Decision
	Queued   time.Duration    // how long it waited to be booked
	Problems []worker.Problem // the worker's, when it was booked
	Trial    bool             // its worker is ejected
	// PrefillLeg is set if the request is split. It is sent and finished by itself.
	PrefillLeg *Reservation

	router   *Router
	request  pool.Request
	version  lora.Version
	scope    block.Scope
	external bool
	check    tokens.Check
	preamble uint64
	response uint64 // the key of the response that the worker stores; 0 for none

	// The model's lock guards these.
	member    *member
	attempt   *monitor.Attempt // the monitor may keep it, and must not keep the prompt with it
	decoder   *member          // of the other leg, if this is a prefill leg
	holder    Holder
	source    pullSource
	loadingOn []string // the workers that were told to load its adapter, so that it can move
	result    monitor.Result
	prefilled bool
	finished  bool
	keepsLoad bool // past Finish
}

// Book chooses a worker and books a plan there, in one step. It waits while the request is queued.
func (r *Router) Book(ctx context.Context, p *Plan, leg Leg) (*Reservation, error) {
	if len(leg.Earlier) > 0 { // it has only just given its place up, and must not lose it to a newcomer
		r.open.Add(1)
	} else if err := r.takePlace(&p.request); err != nil {
		return nil, err
	}
	m := p.model
	for i := range p.tokens {
		m.tokenizer.Learn(&p.tokens[i])
	}
	// A reservation can last an hour, so it does not keep the plan with its body.
	v := &Reservation{router: r, request: p.request, version: p.version, scope: p.Scope, external: leg.External, result: p.expected}
	v.attempt = new(p.attempt)
	v.request.Avoid, v.request.Exclude = p.request.Avoid.With(leg.Avoid...), p.request.Exclude.With(leg.Exclude...)
	if leg.ReturnTo != "" {
		v.request.Workers, v.request.Pinned = []string{leg.ReturnTo}, true
	}
	if leg.Whole {
		v.request.Split = scheduler.SplitNever
	}
	v.request.SkipQueue = (p.request.SkipQueue && !leg.QueuePinned) || !leg.Queue
	if leg.External {
		v.request.PrefillEnd = scheduler.Declared
	}
	settled := make(chan struct{})
	v.result.Booked = r.now()
	for _, earlier := range leg.Earlier {
		v.attempt.Earlier = append(v.attempt.Earlier, earlier.attempt)
	}
	m.locked(func() {
		if leg.MayBeTrial && !p.Pinned && p.request.PrefillWorker == "" {
			v.steer(m)
		}
		v.allowPull(m, &leg)
		v.result.Reservation = m.pool.Submit(v.result.Booked, &v.request, func(booked *pool.Reservation) {
			if booked.Err == nil {
				v.join(m, booked)
				v.chooseSource(booked)
			}
			if booked.PrefillLeg != nil {
				v.PrefillLeg = v.newPrefillLeg(m, booked.PrefillLeg)
			}
			close(settled)
		})
	})
	var err error
	select {
	case <-settled:
		err = v.result.Err
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		m.locked(func() {
			m.pool.Release(r.now(), v.result.Reservation, false, 0)
			if prefill := v.result.PrefillLeg; prefill != nil {
				m.pool.Release(r.now(), prefill, false, 0)
			}
		})
		r.open.Add(-1)
		return nil, err
	}
	v.Queued = r.now().Sub(v.result.Booked)
	v.expect(p)
	if v.PrefillLeg != nil {
		v.PrefillLeg.expect(p)
		// The engine reports the prefill worker's hit, so that leg checks the prediction.
		v.result.ShowsReuse, v.check = false, tokens.Check{}
	}
	return v, nil
}

// join needs the model's lock.
func (v *Reservation) join(m *model, booked *pool.Reservation) {
	v.member = m.members[booked.Worker]
	v.result.Swaps, v.Problems = booked.Chosen().Follower.Swaps(), v.member.monitor.Problems()
	v.member.noteAdapterUse(&v.request)
}

// expect notes what is predicted of a reservation that has been booked.
func (v *Reservation) expect(p *Plan) {
	v.Decision = p.decision(v.result.Decision)
	if result := p.tokensFor(v.Worker); p.generates {
		v.check, v.preamble, v.result.OwnCount = result.Check, p.preamble, result.OwnCount
		v.result.ShowsReuse = v.result.ShowsReuse && !result.MayBeStale
	}
}

// steer keeps a client's second try off the worker that failed its first, or else lends the request to a trial. It needs the model's lock.
func (v *Reservation) steer(m *model) {
	now := v.result.Booked
	if failed := m.group.Unanswered(now, v.attempt.Hash); failed != nil {
		v.request.Avoid, v.attempt.Earlier = v.request.Avoid.With(failed.WorkerID()), []*monitor.Attempt{failed}
		return
	}
	due := m.group.DueForTrial(now)
	if due == nil {
		return
	}
	trial, id := v.request, due.WorkerID()
	switch role := m.members[id].Status.Role; {
	case role == worker.Prefill && (trial.Split == scheduler.SplitAuto || trial.Split == scheduler.SplitAlways):
		trial.PrefillWorker = id
	case role != worker.Prefill && (len(trial.Workers) == 0 || slices.Contains(trial.Workers, id)):
		trial.Workers = []string{id}
	default:
		return
	}
	trial.SkipQueue = true
	if _, err := m.pool.Query(now, &trial); err == nil {
		due.StartTrial(now)
		v.request, v.Trial, v.attempt.Trial = trial, true, true
	}
}

// takePlace counts one more open reservation. At the limit, a request that waits for a tenant with more waiting gives up its place.
func (r *Router) takePlace(request *pool.Request) error {
	limit := r.config.MaxReservations
	if r.open.Add(1) <= int64(limit) {
		return nil
	}
	refusal := apierror.Overloaded("too_many_requests", "the router already has its limit of %d requests open", limit)
	for _, m := range r.Members.models() {
		var displaced bool
		m.locked(func() { displaced = m.pool.Displace(request, refusal) })
		if displaced {
			return nil
		}
	}
	r.open.Add(-1)
	return refusal
}

// Keys returns the first prompt's keys in the worker's block size. The caller must not change them.
func (v *Reservation) Keys() []block.Key { return v.result.Keys() }

// Prepare makes the worker and its agent ready for the request, and waits while its adapter loads.
// With reload, it does not believe that the worker has the adapter.
func (v *Reservation) Prepare(ctx context.Context, reload bool) error {
	if v.request.AdapterSource == pool.Registry && (reload || v.Target.Adapter.State != worker.AdapterReady) {
		adapter, err := v.member.loadAdapter(ctx, v.version)
		if err != nil {
			return err
		}
		v.Target.Adapter = adapter
	}
	info := &v.Target.Worker
	hidden := (info.HidesSalt && v.Target.Salt != "") || (info.HidesAdapter && v.request.Adapter != "")
	if runsPrompt := v.scope != (block.Scope{}); hidden && runsPrompt {
		v.router.config.Fleet.Hint(v.Worker, v.Addressing.Hint(v.Target, uint64(v.scope.Seed())))
	}
	return nil
}

// Sent starts the clocks on the request.
func (v *Reservation) Sent(holder Holder) {
	w := v.member
	w.model.locked(func() {
		now := v.router.now()
		v.holder, w.sent[v.attempt] = holder, v
		v.attempt.Work = scheduler.PrefillWork(v.PromptTokens, float64(v.CachedTokens))
		if sender := v.Prefill; sender != nil { // it may be sent with the prefill leg, and wait as long
			v.attempt.Work = max(v.attempt.Work, sender.Cost.Queue+scheduler.PrefillWork(v.PromptTokens, float64(sender.CachedTokens)))
		}
		v.attempt.Pulls = v.Pull != nil
		w.monitor.Sent(now, v.attempt)
		w.model.pool.StartPrefill(now, v.result.Reservation)
	})
}

// Working notes output from the worker. It takes no lock.
func (v *Reservation) Working() { v.member.monitor.Working() }

// SetPaused says whether the holder has stopped reading the answer, so that the worker's silence is not its own.
func (v *Reservation) SetPaused(paused bool) {
	v.member.model.locked(func() { v.attempt.SetPaused(v.router.now(), paused) })
}

// Settle counts output that the engine has not reported against the tenant's fair share. It comes before the load is released.
func (v *Reservation) Settle(outputTokens int) {
	v.member.model.locked(func() { v.result.Settle(outputTokens) })
}

// KeepLoad says, before Finish, that the worker goes on with the request. Its load then stays booked until ReleaseLoad.
func (v *Reservation) KeepLoad() {
	v.member.model.locked(func() {
		v.keepsLoad = true
		v.result.StopObserving()
	})
}

// ReleaseLoad ends what KeepLoad began.
func (v *Reservation) ReleaseLoad(outputTokens int) {
	var predicted predictions
	v.member.model.locked(func() {
		v.result.Settle(outputTokens)
		predicted = v.release(v.router.now(), true, 0)
	})
	v.share(predicted)
}

// NoteError takes the error that the worker answered with, before Finish.
func (v *Reservation) NoteError(status int, message []byte) {
	v.member.model.locked(func() { v.attempt.Status, v.attempt.Message = status, message })
}

// CausedEjection reports whether the worker has been ejected for failing this request.
func (v *Reservation) CausedEjection() (ejected bool) {
	v.member.model.locked(func() { ejected = v.attempt.Ejected })
	return ejected
}

// FoundNoRoute reports, after Finish, whether the worker turned out to lack the request's route. It is false if that was expected.
func (v *Reservation) FoundNoRoute() (found bool) {
	v.member.model.locked(func() { found = v.attempt.FoundNoRoute })
	return found && !v.request.Avoid.Has(v.Worker)
}

// FirstToken notes that the worker has finished the prompt.
func (v *Reservation) FirstToken() {
	m := v.member.model
	m.locked(func() {
		v.prefilled = true
		now := v.router.now()
		if !v.finished {
			v.member.monitor.FirstOutput(now, v.attempt)
			v.member.act()
		}
		m.pool.EndPrefill(now, v.result.Reservation)
	})
}

// Finish releases the reservation and learns from how it ended. Later calls do nothing.
// Of a refusal, it reports whether another worker might accept the request.
func (v *Reservation) Finish(verdict monitor.Verdict, usage openai.Usage) (worthRetrying bool) {
	r, w := v.router, v.member
	var predicted predictions
	var first bool
	w.model.locked(func() {
		if v.finished {
			return
		}
		v.finished, v.result.Usage, first = true, usage, true
		if !v.attempt.Prefill {
			r.open.Add(-1)
		}
		now := r.now()
		// Health comes first, so that the release does not hand a dead worker the next in the queue.
		if !v.external {
			delete(w.sent, v.attempt)
			worthRetrying, v.holder = w.monitor.Ended(now, v.attempt, verdict, &v.result), nil
			w.act()
			v.check.Compare(w.tokens, &v.Decision.Decision, usage)
		}
		computed := verdict == monitor.Served || (verdict == monitor.Abandoned && v.prefilled)
		if !v.keepsLoad {
			predicted = v.release(now, computed, usage.Output)
		}
	})
	if first && v.response != 0 && usage.HasPrompt {
		r.Responses.noteCached(v, usage.Prompt+usage.Output)
	}
	v.share(predicted)
	return worthRetrying
}

// predictions are what a released request is taken to have left in its worker's cache.
type predictions struct {
	prompts [][]block.Key
	session []block.Key
}

// release needs the model's lock.
func (v *Reservation) release(now time.Time, computed bool, outputTokens int) (predicted predictions) {
	p := v.member.model.pool
	predicted.prompts = p.Release(now, v.result.Reservation, computed, outputTokens)
	if computed {
		predicted.session = p.RememberSession(now, v.result.Reservation)
	}
	return predicted
}

func (v *Reservation) share(predicted predictions) {
	r := v.router
	if len(predicted.prompts)+len(predicted.session) == 0 || r.Replicas.alone() {
		return
	}
	rank := index.RankID{Worker: v.member.id, Rank: v.Rank}
	if predicted.session != nil {
		r.config.Fleet.SharePrediction(rank, predicted.session, true)
	}
	for _, keys := range predicted.prompts {
		r.config.Fleet.SharePrediction(rank, keys, v.result.HasGuessedKeys())
	}
}
