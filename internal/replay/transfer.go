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
	at                 time.Duration // when it arrives
	id                 int
	firstBlock, blocks int // of a pull
}

// send gives a booked request to its first engine, or starts the pull that comes before that.
func (s *simulation) send(id int) {
	o, r := &s.outcomes[id], s.turns[id].reservation
	switch {
	case r.Prefill != nil:
		s.submit(s.byID[r.Prefill.Worker], core.Request{ID: uint64(id), Prompt: o.prompt(), OutputTokens: 1})
	case r.Pull != nil:
		source, first := s.byID[r.Pull.Source.ID], s.answerer(id).engine.Lacks(o.prompt())
		blocks := source.engine.OnHost(o.prompt(), first)
		o.isPulled = blocks > 0
		s.move(source, transfer{id: id, firstBlock: first, blocks: blocks}, blocks*s.Trace.BlockTokens)
	default:
		s.submit(s.answerer(id), core.Request{ID: uint64(id), Prompt: o.prompt(), OutputTokens: o.Output})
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
	s.move(from, transfer{id: id}, o.Input-s.answerer(id).engine.Cached(o.prompt()))
}

func (s *simulation) answerer(id int) *simWorker { return s.byID[s.turns[id].reservation.Worker] }

// move starts a transfer of so many tokens. A worker sends one at a time, and receives one.
func (s *simulation) move(from *simWorker, t transfer, tokens int) {
	to, seconds := s.answerer(t.id), float64(tokens)/cmp.Or(s.Fleet.LinkSpeed, DefaultLinkSpeed)
	end := max(s.now, from.sendsUntil, to.receivesUntil) + time.Duration(seconds*float64(time.Second))
	from.sendsUntil, to.receivesUntil, t.at = end, end, end+transferSetup
	s.transfers = slices.Insert(s.transfers, sort.Search(len(s.transfers), func(i int) bool { return s.transfers[i].at > t.at }), t)
}

// endTransfer puts a split's KV on the device, and a pull's in host memory.
func (s *simulation) endTransfer() {
	t := s.transfers[0]
	s.transfers = s.transfers[1:]
	o, w := &s.outcomes[t.id], s.answerer(t.id)
	request := core.Request{ID: uint64(t.id), Prompt: o.prompt(), OutputTokens: o.Output}
	if o.isSplit {
		request.Received = o.Input
	} else {
		w.engine.Receive(s.now, request.Prompt, t.firstBlock, t.blocks)
	}
	s.submit(w, request)
}

func (r *Request) prompt() core.Prompt {
	return core.Prompt{Scope: core.Scope{Adapter: r.Adapter}, Tokens: r.Blocks, Length: r.Input}
}
