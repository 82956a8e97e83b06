package pool

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// splitRig has a worker for each letter of roles: p for prefill, d for decode and b for both.
func splitRig(transfer worker.Transfer, roles string) *rig {
	r := newRig(queued, len(roles))
	for i, w := range r.workers {
		status := w.Status
		status.Role, status.Transfer = map[byte]worker.Role{'p': worker.Prefill, 'd': worker.Decode}[roles[i]], transfer
		r.Refresh(w, status)
	}
	return r
}

func inMode(mode scheduler.SplitMode, request *Request) *Request {
	request.Split = mode
	return request
}

// route names a decision's workers, as "a>b" for a split and "a~b" for a pull.
func route(d Decision) string {
	switch {
	case d.Prefill != nil:
		return d.Prefill.Worker + ">" + d.Worker
	case d.Pull != nil:
		return d.Pull.Source.ID + "~" + d.Worker
	}
	return d.Worker
}

func TestWhichRequestsAreSplit(t *testing.T) {
	const auto, always, never = scheduler.SplitAuto, scheduler.SplitAlways, scheduler.SplitNever
	const vllm, sglang = worker.NIXL, worker.Bootstrap
	short := func(_ *rig, q *Request) { q.Prompts = ask(1, 64, 1, 5).Prompts }
	for _, c := range []struct {
		name     string
		transfer worker.Transfer
		roles    string
		mode     scheduler.SplitMode
		change   func(*rig, *Request)
		want     string // a route, or part of the refusal
	}{
		{"a long prompt", vllm, "pd", auto, nil, "a>b"},
		{"to a worker with both roles", vllm, "pb", auto, nil, "a>b"},
		{"a short prompt", vllm, "pd", auto, short, "b"},
		{"a short prompt, always", vllm, "pd", always, short, "a>b"},
		{"a short prompt that cannot be served alone", sglang, "pd", auto, short, "a>b"},
		{"cached on the decode worker", vllm, "pd", auto, func(r *rig, q *Request) { r.store(1, index.Device, q) }, "b"},
		{"cached on one prefill worker", vllm, "pppd", auto, func(r *rig, q *Request) { r.store(1, index.Device, q) }, "b>d"},
		{"never", vllm, "pd", never, nil, "b"},
		{"no mode", vllm, "pd", "", nil, "b"},
		{"no protocol", "", "pd", always, nil, "b"},
		{"several choices", vllm, "pd", always, func(_ *rig, q *Request) { q.Choices = 2 }, "b"},
		{"a batch", vllm, "pd", always, func(_ *rig, q *Request) { q.Prompts = slices.Repeat(q.Prompts, 2) }, "b"},
		{"other tokens on the decode worker", vllm, "pd", always, func(_ *rig, q *Request) {
			q.Variants = []Variant{{Workers: map[string]bool{"b": true}, Prompts: q.Prompts}}
		}, "b"},
		{"prefill is down", vllm, "pd", always, func(r *rig, _ *Request) { r.workers[0].Health = Down }, "b"},
		{"prefill is avoided", vllm, "pd", always, func(_ *rig, q *Request) { q.Avoid = NewIDs("a") }, "b"},
		{"prefill is avoided, but needed", sglang, "pd", auto, func(_ *rig, q *Request) { q.Avoid = NewIDs("a") }, "a>b"},
		{"decode is down", vllm, "pd", auto, func(r *rig, _ *Request) { r.workers[1].Health = Down }, "a"},
		{"prefill was tried, and is needed", sglang, "pd", auto, func(_ *rig, q *Request) { q.Exclude = NewIDs("a") }, "1 without a prefill worker"},
		{"decode is down, and needed", sglang, "pd", auto, func(r *rig, _ *Request) { r.workers[1].Health = Down }, "1 only able to prefill"},
		{"unsafe where all must be split", sglang, "pd", never, nil, "1 unable to serve a request that is not split"},
		{"both legs pinned", vllm, "ppdd", auto, func(r *rig, q *Request) {
			short(r, q)
			r.workers[1].Draining, q.PrefillWorker, q.Workers, q.Pinned = true, "b", []string{"c"}, true
		}, "b>c"},
		{"both legs pinned to one worker", vllm, "pd", always, func(_ *rig, q *Request) {
			q.PrefillWorker, q.Workers, q.Pinned = "b", []string{"b"}, true
		}, "b"},
		{"prefill pinned to a decode worker", vllm, "pdd", auto, func(_ *rig, q *Request) { q.PrefillWorker = "b" }, "1 not a prefill worker"},
	} {
		r, request := splitRig(c.transfer, c.roles), inMode(c.mode, ask(1, 8000, 1, 5))
		if c.change != nil {
			c.change(r, request)
		}
		d, err := r.Query(r.now, request)
		booked := r.submit(request)
		switch {
		case strings.Contains(c.want, " "):
			if code(err) != "no_worker" || !strings.Contains(err.Error(), c.want) || booked.Err == nil {
				t.Errorf("%s: got %q and %v, want a refusal with %q", c.name, route(d), err, c.want)
			}
		case route(d) != c.want || route(booked.Decision) != c.want || (booked.PrefillLeg != nil) != (d.Prefill != nil):
			t.Errorf("%s: the query says %q (%v) and the booking %q, want %q", c.name, route(d), err, route(booked.Decision), c.want)
		}
	}
}

func TestEachLegHasItsOwnLoadAndOnlyPrefillQueues(t *testing.T) {
	r := splitRig(worker.NIXL, "pd")
	load := func(w int) scheduler.Load { return r.OwnLoad(r.now, r.workers[w].Ranks[0]) }
	first := r.submit(inMode(scheduler.SplitAlways, ask(1, 8000, 1, 5)))
	if load(0).PrefillTokens != 8005 || load(1) != (scheduler.Load{Requests: 1, Sequences: 1, Context: 8005}) {
		t.Fatalf("the legs are booked as %+v and %+v", load(0), load(1))
	}
	second := r.submit(inMode(scheduler.SplitAlways, ask(1, 8000, 2, 5)))
	if second.Chosen() != nil || !slices.Equal(r.requests(), []int{1, 1}) {
		t.Fatalf("a request did not wait for the prefill worker: %v", r.requests())
	}
	r.Release(r.now, first.PrefillLeg, true, 0)
	if second.PrefillLeg == nil || second.Prefill.CachedTokens != 8000 || !slices.Equal(r.requests(), []int{1, 2}) {
		t.Fatalf("after the first prefill, the second request has %+v and the workers %v", second.Prefill, r.requests())
	}
	r.Release(r.now, second, false, 0) // before its prefill leg
	r.Release(r.now, second.PrefillLeg, true, 0)
	r.Release(r.now, first, true, 10)
	if load(0) != (scheduler.Load{}) || load(1) != (scheduler.Load{}) {
		t.Errorf("%+v and %+v are left", load(0), load(1))
	}
}

func TestASlowLinkStopsSplitsUntilItIsForgotten(t *testing.T) {
	for transfer, want := range map[time.Duration]string{50 * time.Millisecond: "a>b", 3 * time.Second: "b"} {
		r := splitRig(worker.NIXL, "pd")
		for i := range 3 {
			b := r.submit(inMode(scheduler.SplitAlways, ask(i, 8000, i, 5)))
			r.wait(250 * time.Millisecond)
			r.Release(r.now, b.PrefillLeg, true, 0)
			r.wait(transfer)
			r.EndPrefill(r.now, b)
			r.Release(r.now, b, true, 1)
		}
		request := inMode(scheduler.SplitAuto, ask(9, 8000, 9, 5))
		if got := route(r.query(t, request)); got != want {
			t.Errorf("after transfers of %v: %s, want %s", transfer, got, want)
		}
		r.wait(5 * time.Minute)
		if got := route(r.query(t, request)); got != "a>b" {
			t.Errorf("long after transfers of %v: %s", transfer, got)
		}
	}
}

// pullRig has a prompt on a, which is decoding for many others, and an idle b. Both have the peer tier.
func pullRig() (*rig, *Request) {
	r, request := newRig(queued, 2), ask(1, 16000, 1, 5)
	for _, w := range r.workers {
		status := w.Status
		status.CacheBlocks, w.PeerTier = 400_000/blockSize, true
		r.Refresh(w, status)
	}
	r.workers[0].Ranks[0].Load().SetPeers(scheduler.Load{Requests: 8, Sequences: 8, Context: 200_000})
	r.store(0, index.Device, request)
	r.store(0, index.Host, request)
	request.MayPull = true
	return r, request
}

func TestWhichRequestsPull(t *testing.T) {
	churn := func(r *rig) {
		for i := range 8 {
			other := ask(100+i, 80_000, i, 5)
			other.Workers = []string{"b"}
			r.Release(r.now, r.submit(other), false, 0)
		}
		r.wait(TickInterval)
	}
	for _, c := range []struct {
		name   string
		change func(*rig, *Request)
		want   string
	}{
		{"from a busy holder", func(*rig, *Request) {}, "a~b"},
		{"not from an idle one", func(r *rig, _ *Request) { r.workers[0].Ranks[0].Load().SetPeers(scheduler.Load{}) }, "a"},
		{"not unless the caller can", func(_ *rig, q *Request) { q.MayPull = false }, "a"},
		{"not without the tier there", func(r *rig, _ *Request) { r.workers[0].PeerTier = false }, "a"},
		{"not without the tier here", func(r *rig, _ *Request) { r.workers[1].PeerTier = false }, "a"},
		{"not from an avoided source", func(_ *rig, q *Request) { q.AvoidSources = []string{"a"} }, "a"},
		{"not over live prefixes", func(r *rig, _ *Request) { churn(r) }, "a"},
		{"from a draining holder, wherever it goes", func(r *rig, _ *Request) { churn(r); r.workers[0].Draining = true }, "a~b"},
		{"from the worker that it left", func(_ *rig, q *Request) { q.Exclude = NewIDs("a") }, "a~b"},
		{"not from a dead one", func(r *rig, _ *Request) { r.workers[0].Health = Down }, "b"},
		{"not a few tokens", func(r *rig, q *Request) { r.workers[0].Draining, q.Prompts = true, ask(1, 160, 2, 8000).Prompts }, "b"},
	} {
		r, request := pullRig()
		r.wait(TickInterval)
		c.change(r, request)
		if d := r.query(t, request); route(d) != c.want || (d.Pull != nil && (d.Pull.Tokens != 16000 || d.CachedTokens != 0)) {
			t.Errorf("%s: %s with %+v, want %s", c.name, route(d), d.Pull, c.want)
		}
	}
}

func TestASlowPullTeachesOnlyIfItHit(t *testing.T) {
	for missed, want := range map[bool]string{true: "a~b", false: "b"} {
		r, request := pullRig()
		r.workers[0].Draining = true
		b := r.submit(request)
		if load := r.OwnLoad(r.now, b.Chosen()); load.PrefillTokens != 5 {
			t.Fatalf("a pull is booked as %+v", load)
		}
		r.wait(3 * time.Second)
		r.EndPrefill(r.now, b)
		if missed {
			b.PullMissed()
		}
		r.Release(r.now, b, false, 0)
		if got := route(r.query(t, request)); got != want {
			t.Errorf("missed=%v: %s, want %s", missed, got, want)
		}
	}
}

func TestKVThatHasYetToArriveIsNoHit(t *testing.T) {
	r := splitRig(worker.NIXL, "pd")
	first, twin := r.submit(inMode(scheduler.SplitAuto, ask(1, 8000, 1, 5))), inMode(scheduler.SplitAuto, ask(1, 8000, 2, 5))
	r.Release(r.now, first.PrefillLeg, true, 0)
	if d := r.query(t, twin); route(d) != "a>b" || d.CachedTokens != 0 {
		t.Errorf("during the transfer: %s with %d cached tokens", route(d), d.CachedTokens)
	}
	r.EndPrefill(r.now, first)
	if d := r.query(t, twin); route(d) != "b" || d.CachedTokens != 8000 {
		t.Errorf("after the transfer: %s with %d cached tokens", route(d), d.CachedTokens)
	}
}
