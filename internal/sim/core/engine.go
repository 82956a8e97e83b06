package core

import (
	"cmp"
	"errors"
	"math"
	"slices"
	"sort"
	"time"
)

// Errors of Submit.
var (
	errEmptyPrompt = errors.New("the prompt is empty")
	errTooLong     = errors.New("the prompt and its output do not fit in the cache")
)

// Engine is one simulated rank.
type Engine struct {
	config  Config
	cache   *cache
	slots   slots
	waiting []*sequence
	running []*sequence
	run     run
	totals  Stats

	out, spare Output
}

// sequence is a request and how far it has come.
type sequence struct {
	Request
	hashes    []uint64 // of every full block whose tokens are known
	blocks    []int32  // held on the device, in order
	stored    int      // leading blocks that are in the cache
	fork      int      // blocks that were cached, but that the window group could not serve
	cached    int      // tokens
	computed  int      // tokens with KV
	generated int
	chunk     int // tokens computed in each step of the run; 0 if it sits out
}

func (s *sequence) decoding() bool { return s.generated > 0 }

// run is the steps in progress. Several are planned at once only while all
// requests decode; each step is then longer than the last by the same amount.
type run struct {
	steps  int // 0 when idle
	start  time.Duration
	first  time.Duration
	growth time.Duration
}

func (r run) endOf(steps int) time.Duration {
	n := time.Duration(steps)
	return r.start + n*r.first + r.growth*(n*(n-1)/2)
}

// New returns an idle engine with an empty cache.
func New(config Config) *Engine {
	config = config.withDefaults()
	return &Engine{config: config, cache: newCache(config), slots: slots{limit: config.AdapterSlots}}
}

// Submit queues a request that arrives at now.
func (e *Engine) Submit(now time.Duration, request Request) error {
	request.Length = cmp.Or(request.Length, len(request.Tokens))
	request.OutputTokens = max(1, request.OutputTokens)
	if request.Length <= 0 {
		return errEmptyPrompt
	}
	s := &sequence{Request: request}
	if s.OutputTokens > e.config.CacheTokens || e.cache.blocksFor(s) > e.cache.device.size {
		return errTooLong
	}
	s.hashes = e.cache.hashChain(s.Prompt)
	e.interrupt(now)
	e.waiting = append(e.waiting, s)
	if e.run.steps == 0 {
		e.plan(now)
	}
	return nil
}

// Abort drops a request, and reports whether it was still unfinished. What it
// had computed stays cached.
func (e *Engine) Abort(now time.Duration, id uint64) bool {
	e.interrupt(now)
	hasID := func(s *sequence) bool { return s.ID == id }
	if i := slices.IndexFunc(e.waiting, hasID); i >= 0 {
		e.waiting = slices.Delete(e.waiting, i, i+1)
		return true
	}
	i := slices.IndexFunc(e.running, hasID)
	if i < 0 {
		return false
	}
	e.retire(e.running[i])
	e.running = slices.Delete(e.running, i, i+1)
	return true
}

// Next returns when Advance should next be called, or false if the engine is
// idle. Ask again after every call that takes the time.
func (e *Engine) Next() (time.Duration, bool) {
	switch {
	case len(e.out.Progress) > 0: // Submit or Abort has run past these
		return e.out.Progress[0].At, true
	case len(e.out.Batches) > 0:
		return e.out.Batches[0].At, true
	}
	return e.run.endOf(e.run.steps), e.run.steps > 0
}

// Advance runs the engine up to now, and returns what has happened since the
// last call. The two lists are reused after the next Advance; the events in
// them are the caller's to keep.
func (e *Engine) Advance(now time.Duration) Output {
	e.runUntil(now)
	out := e.out
	clear(e.spare.Batches)
	e.out, e.spare = Output{e.spare.Progress[:0], e.spare.Batches[:0]}, out
	return out
}

// Reset empties the cache. Like vLLM, it refuses while requests are running,
// and announces the change only with its next step, unless Publish is called.
func (e *Engine) Reset(now time.Duration) bool {
	e.runUntil(now)
	if len(e.running) > 0 {
		return false
	}
	e.cache.wipe()
	e.cache.events = append(e.cache.events, Event{Kind: Cleared})
	return true
}

// Wipe empties the cache without an event, as no sound engine would.
func (e *Engine) Wipe() { e.cache.wipe() }

// Cached returns the cached tokens that the prompt would get if it were
// admitted now. It changes nothing.
func (e *Engine) Cached(prompt Prompt) int {
	prompt.Length = cmp.Or(prompt.Length, len(prompt.Tokens))
	found := e.cache.lookUp(prompt, e.cache.hashChain(prompt))
	return found.tokens + found.reloaded
}

// Held returns how many leading blocks of the prompt are on the device, its
// last one included. It changes nothing.
func (e *Engine) Held(prompt Prompt) int {
	prompt.Length = cmp.Or(prompt.Length, len(prompt.Tokens))
	hashes := e.cache.hashChain(prompt)
	return e.cache.device.leading(hashes)
}

// Stats returns the engine's state as of the last call that took the time.
func (e *Engine) Stats() Stats {
	stats := e.totals
	stats.Waiting, stats.Running = len(e.waiting), len(e.running)
	stats.TotalBlocks = e.cache.device.size
	stats.UsedBlocks = e.cache.device.used
	stats.CachedBlocks = e.cache.device.named
	return stats
}

func (e *Engine) runUntil(now time.Duration) {
	for e.run.steps > 0 {
		end := e.run.endOf(e.run.steps)
		if end > now {
			return
		}
		e.complete(end)
		e.plan(end)
	}
}

// interrupt ends the run with the step that is in progress at now, so that the
// next step can take a change into account.
func (e *Engine) interrupt(now time.Duration) {
	e.runUntil(now)
	if e.run.steps <= 1 {
		return
	}
	past := sort.Search(e.run.steps, func(i int) bool { return e.run.endOf(i+1) > now })
	if past > 0 {
		e.run.steps = past
		end := e.run.endOf(past)
		e.complete(end)
		e.plan(end)
	}
	e.run.steps = min(e.run.steps, 1)
}

// plan starts the next run: running requests first, then waiting ones in order
// of arrival, within the step's budget of tokens.
func (e *Engine) plan(now time.Duration) {
	e.run = run{steps: math.MaxInt, start: now, first: e.config.Timing.Step}
	budget := e.config.StepTokens
	for _, s := range e.running {
		budget -= e.schedule(s, budget)
	}
	for i := 0; i < len(e.waiting) && budget > 0 && len(e.running) < e.config.MaxSequences; {
		s := e.waiting[i]
		if !e.slots.hasRoomFor(s.Scope) { // like vLLM, let later requests pass it
			i++
			continue
		}
		if !e.admit(s) {
			break
		}
		e.waiting = slices.Delete(e.waiting, i, i+1)
		budget -= e.schedule(s, budget)
	}
	if len(e.running) == 0 {
		e.run = run{}
	}
}

func (e *Engine) admit(s *sequence) bool {
	found, ok := e.cache.reserve(s)
	if !ok {
		return false
	}
	s.cached, s.computed = found.tokens+found.reloaded, found.tokens
	if received := min(s.Received, s.Length-1); received > s.computed {
		s.cached, s.computed = max(s.cached, received), received
	}
	e.run.first += time.Duration(found.hostBlocks*e.config.BlockSize) * e.config.Timing.HostToken
	if e.slots.acquire(s.Scope) {
		e.run.first += e.config.Timing.AdapterLoad
		e.totals.AdapterLoads++
	}
	e.totals.PromptTokens += int64(s.Length)
	e.totals.CachedTokens += int64(s.cached)
	e.running = append(e.running, s)
	return true
}

// schedule adds a sequence's work to the run, and returns its tokens per step.
func (e *Engine) schedule(s *sequence, budget int) int {
	if s.decoding() && budget > 0 {
		s.chunk = 1
		e.run.first += e.config.Timing.Token + time.Duration(s.computed)*e.config.Timing.ContextToken
		e.run.growth += e.config.Timing.ContextToken
		e.run.steps = min(e.run.steps, e.quietSteps(s))
		return 1
	}
	s.chunk = max(0, min(budget, s.Length-s.computed))
	pairs := float64(s.chunk) * (float64(s.computed) + float64(s.chunk)/2)
	e.run.first += time.Duration(s.chunk)*e.config.Timing.Token + time.Duration(pairs*e.config.Timing.PairNanos)
	e.run.steps = 1
	// Blocks are cached when they are scheduled, so a request that is admitted
	// later in the same step already shares them.
	e.cache.store(s, s.computed+s.chunk)
	return s.chunk
}

// quietSteps is how many decode steps it takes until something shows.
func (e *Engine) quietSteps(s *sequence) int {
	if e.config.EveryToken {
		return 1
	}
	steps := s.OutputTokens - s.generated
	if !e.config.Rules.Radix && s.stored < len(s.hashes) {
		steps = min(steps, (s.stored+1)*e.config.BlockSize+e.cache.lookahead-s.computed)
	}
	return steps
}

func (e *Engine) complete(now time.Duration) {
	e.running = slices.DeleteFunc(e.running, func(s *sequence) bool {
		s.computed += s.chunk * e.run.steps
		if s.chunk == 0 || s.computed < s.Length {
			return false
		}
		s.generated += e.run.steps
		e.totals.GeneratedTokens += int64(e.run.steps)
		if !e.config.Rules.Radix {
			e.cache.store(s, s.computed)
		}
		done := s.generated == s.OutputTokens
		if done || s.generated == 1 || e.config.EveryToken {
			e.out.Progress = append(e.out.Progress, Progress{now, s.ID, s.generated, s.cached, done})
		}
		if done {
			e.totals.Finished++
			e.retire(s)
		}
		return done
	})
	e.publish(now)
}

func (e *Engine) retire(s *sequence) {
	e.cache.release(s)
	e.slots.release(s.Scope)
}

// Publish puts out the events that are waiting for the end of a step.
func (e *Engine) Publish(now time.Duration) {
	e.runUntil(now)
	e.publish(now)
}

func (e *Engine) publish(now time.Duration) {
	if len(e.cache.events) > 0 {
		e.out.Batches = append(e.out.Batches, Batch{At: now, Events: e.cache.events})
		e.cache.events = nil
	}
}
