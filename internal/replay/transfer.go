package replay

import (
	"cmp"
	"slices"
	"sort"
	"time"

	"github.com/kvrouter/kvrouter/internal/sim/core"
)

const (
	// DefaultLinkSpeed is 25 GB/s in tokens of an 8B model.
	DefaultLinkSpeed = 190_000
	transferSetup    = 15 * time.Millisecond
)

// A transfer is KV on its way to the worker that will answer a request.
type transfer struct {
	at       time.Duration // when it arrives
	id       int
	received int // leading tokens that the worker then has
}

// send gives a booked request to its first engine, or starts the pull that comes before that.
func (s *simulation) send(id int) {
	o, r := &s.outcomes[id], s.turns[id].reservation
	switch {
	case r.Prefill != nil:
		s.submit(s.byID[r.Prefill.Worker], core.Request{ID: uint64(id), Prompt: o.prompt(), OutputTokens: 1})
	case r.Pull != nil:
		source := s.byID[r.Pull.Source.ID]
		o.pulled = s.move(id, source, source.engine.Cached(o.prompt()))
	default:
		s.submit(s.byID[r.Worker], core.Request{ID: uint64(id), Prompt: o.prompt(), OutputTokens: o.Output})
	}
}

func (s *simulation) submit(w *simWorker, request core.Request) {
	err := w.engine.Submit(s.now, request)
	w.plan()
	if err != nil {
		s.outcomes[request.ID].err = err
		s.end(int(request.ID))
	}
}

// handOver ends a prefill leg. Its one token is discarded, as with vLLM.
func (s *simulation) handOver(from *simWorker, progress core.Progress) {
	id := int(progress.ID)
	o := &s.outcomes[id]
	o.isSplit, o.cached = true, progress.CachedTokens
	s.replicaOf(id).Release(s.clock(), s.turns[id].reservation.PrefillLeg, true, 0)
	s.move(id, from, o.Input)
}

// move sends a request's worker what it lacks of the prompt's first tokens, and returns how many those are.
// A worker sends one transfer at a time, and receives one.
func (s *simulation) move(id int, from *simWorker, tokens int) int {
	to := s.byID[s.turns[id].reservation.Worker]
	lacking := max(tokens-to.engine.Cached(s.outcomes[id].prompt()), 0)
	seconds := float64(lacking) / cmp.Or(s.Fleet.LinkSpeed, DefaultLinkSpeed)
	end := max(s.now, from.sendsUntil, to.receivesUntil) + time.Duration(seconds*float64(time.Second))
	from.sendsUntil, to.receivesUntil = end, end
	t := transfer{end + transferSetup, id, tokens}
	s.transfers = slices.Insert(s.transfers, sort.Search(len(s.transfers), func(i int) bool { return s.transfers[i].at > t.at }), t)
	return lacking
}

func (s *simulation) endTransfer() {
	t := s.transfers[0]
	s.transfers = s.transfers[1:]
	o := &s.outcomes[t.id]
	request := core.Request{ID: uint64(t.id), Prompt: o.prompt(), OutputTokens: o.Output, Received: t.received}
	s.submit(s.byID[s.turns[t.id].reservation.Worker], request)
}

func (r *Request) prompt() core.Prompt {
	return core.Prompt{Scope: core.Scope{Adapter: r.Adapter}, Tokens: r.Blocks, Length: r.Input}
}
