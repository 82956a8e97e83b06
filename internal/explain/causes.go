package explain

import (
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/tokens"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// A cause is why a worker had to compute some tokens. It is a label value of a metric, so the set is closed.
type cause string

const (
	neverSeen           cause = "never_seen"
	diverged            cause = "diverged"
	evicted             cause = "evicted"
	lostOnLoad          cause = "lost_on_load"
	holderUnavailable   cause = "holder_unavailable"
	otherSalt           cause = "other_salt"
	otherAdapterVersion cause = "other_adapter_version"
	otherAdapter        cause = "other_adapter"
	workerProblem       cause = "worker_problem"
	notDelivered        cause = "not_delivered"
	pullMissed          cause = "pull_missed"
	cacheSkipped        cause = "cache_skipped"
	outsideWindow       cause = "outside_window"
	lastBlock           cause = "last_block"
	notTracked          cause = "not_tracked"
	estimated           cause = "estimated"
)

const (
	// grain is how many tokens one remembered key covers, whatever the workers' block sizes.
	grain = 16
	// The sizes of the two prefix trees, in keys of 4 bytes.
	scopedCapacity, unscopedCapacity = 8 << 20, 2 << 20
)

// A miss is a stretch of a prompt with one cause.
type miss struct {
	cause        cause
	from, tokens int
	worker       string        // who had them
	note         string        // the words that vary with the cause
	age          time.Duration // since the eviction if timed, else since they were last seen
	timed        bool
}

// classifier finds the causes of misses. It is for one goroutine at a time.
type classifier struct {
	fleet *router.Router
	// The second tree leaves salt and adapter out of its keys.
	scoped, unscoped *prefixes
	keys             []block.Key
}

func newClassifier(fleet *router.Router) classifier {
	return classifier{fleet: fleet, scoped: newPrefixes(scopedCapacity), unscoped: newPrefixes(unscopedCapacity)}
}

// An attribution walks one prompt from the end of what was reused, giving each stretch its cause.
// Its length, its place and its misses count the engine's tokens, and the record counts the router's.
type attribution struct {
	*call.Record
	entry      *entry
	length, at int
	misses     []miss
}

// place is where the attribution stands, in the router's tokens.
func (t *attribution) place() int { return int(math.Round(float64(t.at) / t.entry.scale)) }

// slack is how far a place that is scaled from bytes may lie from the engine's, as a prompt's bytes for each token vary along it.
func (t *attribution) slack() int {
	if t.entry.scale == 1 || !t.entry.reported {
		return 0
	}
	return max(t.length/10, 2*t.entry.inEngineTokens(t.Target.Worker.BlockSize))
}

// blameUpTo is blame for an end in the router's tokens.
func (t *attribution) blameUpTo(end int, m miss) {
	if end = t.entry.inEngineTokens(end); end > t.at+t.slack() {
		t.blame(end, m)
	}
}

// blame gives a cause to the tokens from where the attribution stands up to end, if there are any.
func (t *attribution) blame(end int, m miss) {
	end = min(end, t.length)
	if end > t.at {
		m.from, m.tokens, t.at = t.at, end-t.at, end
		t.misses = append(t.misses, m)
	}
}

// reusable is what the chosen worker would reuse if it held so many leading tokens.
func (t *attribution) reusable(held int) int {
	size := t.Target.Worker.BlockSize
	return t.Addressing.Reusable(held-held%size, t.PromptTokens, size)
}

// promptLegOf turns the record of a split into its prefill leg's, since that worker's cache decided the hit, and returns the other leg.
func promptLegOf(record *call.Record) (*call.Record, *decodeLeg) {
	if record.Prefill == nil {
		return record, nil
	}
	leg := *record
	leg.Decision.Decision = *record.Prefill
	leg.Held = record.Held
	return &leg, &decodeLeg{record.Candidate, record.Candidates}
}

func (c *classifier) explain(record *call.Record) *entry {
	record, decode := promptLegOf(record)
	e := newEntry(record)
	e.decode, e.chosen.CachedTokens = decode, record.PredictedTokens()
	if !e.computed {
		return e
	}
	t := attribution{Record: record, entry: e, length: e.promptTokens, at: e.reused()}
	scoped, unscoped := c.recall(record, e.end())
	switch {
	case record.Batch:
		t.blame(t.length, miss{cause: notTracked, note: "the prompts of a batch are not explained one by one"})
	case record.SkipsCache && record.Usage.HasCached:
		t.blame(t.length, miss{cause: cacheSkipped})
	default:
		t.blameWorkers()
		c.blameLoss(&t, scoped)
		t.blameScope(unscoped, scoped)
		t.blameNovelty(scoped)
	}
	e.misses = t.misses
	return e
}

// recall remembers a prompt, and returns how much of it was seen before in its scope, and in any.
func (c *classifier) recall(record *call.Record, end time.Time) (scoped, unscoped match) {
	now := &sighting{at: end, worker: record.Worker, name: record.Name, adapter: record.Target.Adapter.EngineName}
	// The booking's keys will do where its blocks are of this size, which its first key shows.
	count := len(record.Tokens) / grain
	c.keys = record.Scope.AppendKeys(c.keys[:0], record.Tokens[:min(count, 1)*grain], grain)
	if count > 0 && len(record.Keys) >= count && record.Keys[0] == c.keys[0] {
		c.keys = append(c.keys[:0], record.Keys[:count]...)
	} else {
		c.keys = record.Scope.AppendKeys(c.keys[:0], record.Tokens, grain)
	}
	// Only requests that had ended count as seen. The booking's own figures cover those still in flight.
	scoped = c.scoped.visit(c.keys, record.Start.Add(record.Queued), now)
	if bare := block.NewScope(record.Model, "", ""); bare != record.Scope {
		c.keys = bare.AppendKeys(c.keys[:0], record.Tokens, grain)
	}
	return scoped, c.unscoped.visit(c.keys, record.Start.Add(record.Queued), now)
}

// blameWorkers covers what some eligible worker was thought to have.
func (t *attribution) blameWorkers() {
	broken := miss{cause: notDelivered, worker: t.Worker, note: "it lost them before the request ran, or computed them for two requests at once"}
	if problem, ok := blameProblem(t.Worker, t.Problems); ok {
		broken = problem
	} else if t.Mode != worker.Exact {
		broken.note = "its mode is " + string(t.Mode) + ", so that was a guess"
	}
	t.blameUpTo(t.CachedTokens, broken)
	if t.Pull != nil {
		t.blameUpTo(t.PredictedTokens(), miss{cause: pullMissed, worker: t.Pull.Source.ID})
	}
	lost := miss{cause: lostOnLoad}
	for _, c := range t.Candidates {
		if c.CachedTokens == t.AvailableTokens {
			lost.worker = c.Worker
			break
		}
	}
	t.blameUpTo(t.AvailableTokens, lost)
	t.blameUpTo(t.CachedTokens+t.ForkedTokens, miss{cause: outsideWindow, worker: t.Worker})
}

// blameProblem blames a worker's first problem, other than those that cause no misses.
func blameProblem(id string, problems []worker.Problem) (miss, bool) {
	for _, problem := range problems {
		if problem.Kind.IsAboutCache() && problem.Kind != worker.NoCachedTokens {
			return miss{cause: workerProblem, worker: id, note: string(problem.Kind) + ": " + problem.Cause}, true
		}
	}
	return miss{}, false
}

// blameLoss covers what was cached once, and that no eligible worker had any more.
func (c *classifier) blameLoss(t *attribution, seen match) {
	size, booked := t.Target.Worker.BlockSize, t.Start.Add(t.Queued)
	held := t.place() / size
	if end := t.reusable(seen.keys * grain); end > t.place() {
		t.blameUpTo(end, c.whyGone(t, seen.by, t.Keys[:min(held+1, len(t.Keys))]))
		return
	}
	// Another replica may have routed it, or a worker generated it.
	if end := t.reusable(c.fleet.Evictions.UpTo(t.Keys, held, booked) * size); end > t.place() && held < len(t.Keys) {
		t.blameUpTo(end, miss{cause: evicted, age: max(booked.Sub(c.fleet.Evictions.Last(t.Keys[held:held+1])), 0), timed: true})
	}
}

// whyGone is given the prompt's keys up to the first that is missing.
func (c *classifier) whyGone(t *attribution, last *sighting, keys []block.Key) miss {
	booked := t.Start.Add(t.Queued)
	gone := miss{cause: evicted, worker: last.worker, age: booked.Sub(last.at)}
	// The first missing block's own eviction is the one that counts. Failing that, it left with an earlier one.
	for _, part := range [][]block.Key{keys[max(len(keys)-1, 0):], keys} {
		if at := c.fleet.Evictions.Last(part); at.After(last.at) && at.Before(t.Start.Add(t.Duration)) {
			gone.age, gone.timed = max(booked.Sub(at), 0), true
			return gone
		}
	}
	holder, present := c.fleet.Worker(last.worker)
	if why := t.whyPassedOver(last.worker, &holder, present); why != "" {
		return miss{cause: holderUnavailable, worker: last.worker, note: why}
	}
	if problem, ok := blameProblem(last.worker, holder.Problems); ok {
		return problem
	}
	return gone
}

func (t *attribution) whyPassedOver(id string, holder *router.WorkerState, present bool) string {
	switch {
	case id == t.Worker:
		return ""
	case !present:
		return "it has left the fleet"
	case t.Pinned:
		return "the request was pinned to another"
	case holder.Draining:
		return "it is draining"
	case !holder.Healthy:
		return "it is unhealthy"
	case len(t.Attempts) > 1:
		return "this was a retry, after the first worker failed"
	case holder.MaxContext > 0 && holder.MaxContext <= t.PromptTokens:
		return "the prompt is too long for it"
	}
	return ""
}

// blameScope covers what was seen only under another salt or adapter.
func (t *attribution) blameScope(seen, inScope match) {
	if seen.keys <= inScope.keys {
		return
	}
	m, adapter := miss{cause: otherSalt}, t.Target.Adapter.EngineName
	switch other := seen.by; {
	case other.adapter == adapter:
	case other.adapter != "" && adapter != "" && other.name == t.Name:
		m = miss{cause: otherAdapterVersion, note: t.Name}
	default:
		m = miss{cause: otherAdapter, note: cmp.Or(other.name, t.Model)}
	}
	t.blameUpTo(t.reusable(seen.keys*grain), m)
}

// blameNovelty covers the rest.
func (t *attribution) blameNovelty(seen match) {
	size, place := t.Target.Worker.BlockSize, t.place()
	// Predictions are whole blocks of the router's tokens, which may be longer than the engine's.
	inLastBlock := t.at >= t.Addressing.Reusable(t.length-t.length%size, t.length, size) ||
		!t.entry.reported && t.length-t.at <= t.entry.inEngineTokens(size)
	nothingNew := place >= t.reusable(t.PromptTokens) || t.slack() > 0 && seen.keys*grain >= t.reusable(t.PromptTokens) && seen.keys > 0
	switch known := len(t.Tokens); {
	case inLastBlock:
		t.blame(t.length, miss{cause: lastBlock})
	case known < t.PromptTokens && place >= known-known%size && t.TokenSource != tokens.FromBytes:
		t.blame(t.length, miss{cause: notTracked, note: "the router cannot follow a prompt past an image or other media"})
	case nothingNew && t.TokenSource == tokens.FromBytes:
		t.blame(t.length, miss{cause: estimated})
	case nothingNew && t.length != t.PromptTokens:
		t.blame(t.length, miss{cause: notTracked, note: fmt.Sprintf(
			"the engine counted %d tokens where the router counted %d, so the rest cannot be followed", t.length, t.PromptTokens)})
	case seen.forks && t.at <= t.entry.inEngineTokens(seen.keys*grain)+t.slack():
		t.blame(t.length, miss{cause: diverged})
	default:
		t.blame(t.length, miss{cause: neverSeen})
	}
}
