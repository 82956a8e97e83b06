package router

import (
	"cmp"
	"crypto/rand"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/internal/router/pool"
)

// PullOutcome is what became of a pull. It is a label value of a metric, so the set is closed.
type PullOutcome string

// The outcomes.
const (
	PullDelivered PullOutcome = "delivered"
	PullMissed    PullOutcome = "missed"  // the worker computed at least half of it
	PullStalled   PullOutcome = "stalled" // the attempt was given up while it waited
	PullUnknown   PullOutcome = "unknown" // the engine reported no cached tokens
)

// PullResult is a pull that an attempt was to make. The zero value stands for none.
type PullResult struct {
	Source            string
	Rank              int
	Tokens, Delivered int
	Outcome           PullOutcome
}

// A pullSource is the rank that a request names to its worker, for a pull or only to open their link.
type pullSource struct {
	member  *member // nil for none
	rank    int
	address string
	linked  bool // the link has had time to open
	stalled bool
}

// PredictedTokens is how much of the prompt the worker should not have to compute: what it has, and what it pulls.
func (d *Decision) PredictedTokens() int {
	if d.Pull == nil {
		return d.PromptLeg().CachedTokens
	}
	return d.CachedTokens + d.Pull.Tokens
}

// allowPull keeps a retry from the workers that have failed the request. It needs the model's lock.
func (v *Reservation) allowPull(m *model, leg *Leg) {
	request := &v.request
	// The engine would give all the sequences of a request the one id of its pull.
	request.MayPull = leg.MayPull && request.Choices <= 1 && len(request.Prompts) == 1 && m.agreesOnPath(request.Adapter)
	for _, earlier := range leg.Earlier {
		switch source := &earlier.source; {
		case source.stalled:
			request.MayPull = false
		case !earlier.member.moving:
			request.AvoidSources = append(request.AvoidSources, earlier.Worker)
		}
	}
}

// agreesOnPath is false if peers keep an adapter in different folders. vLLM hashes the folder, so they would share no block.
func (m *model) agreesOnPath(adapter string) bool {
	if adapter == "" {
		return true
	}
	agreed := ""
	for w := range m.pool.WorkersWith(adapter) {
		if !w.PeerTier {
			continue
		}
		path := w.Adapter(adapter).Path
		if agreed = cmp.Or(agreed, path); path != "" && path != agreed {
			return false
		}
	}
	return true
}

// chooseSource follows the booking. A request with nothing to pull opens a link, so that the first real pull finds it open.
// It needs the model's lock.
func (v *Reservation) chooseSource(booked *pool.Reservation) {
	w := v.member
	if !v.request.MayPull || !w.PeerTier || booked.Prefill != nil {
		return
	}
	var peer *pool.Rank
	if pull := booked.Pull; pull != nil {
		peer = w.model.members[pull.Source.ID].Ranks[pull.Rank]
	} else if len(v.attempt.Earlier) == 0 {
		peer = w.model.group.UnlinkedPeer(booked.Chosen())
	}
	if peer == nil {
		return
	}
	isFirst, isOpen := w.model.group.UseLink(v.router.now(), booked.Chosen(), peer)
	status := &peer.Worker.Status
	v.source = pullSource{member: w.model.members[status.ID], rank: peer.Number, address: status.PeerAddress, linked: isOpen}
	if isFirst {
		booked.Pull = nil
	} else {
		booked.AvailableTokens = max(booked.AvailableTokens, booked.CachedTokens+booked.Pull.Tokens)
	}
}

// AddressPull adds the edit that names the source, if there is one. Its id is never the request's own, which a client may choose.
func (v *Reservation) AddressPull(edits *openai.Edits) {
	if puller, pulls := v.Addressing.(engine.Puller); pulls && v.source.member != nil {
		puller.AddressPull(edits, v.source.address, v.source.rank, rand.Text())
	}
}

// StalledBy returns the source that the attempt may have been waiting for when it was given up, or "". It follows EndPull.
func (v *Reservation) StalledBy() string {
	if !v.source.stalled {
		return ""
	}
	return v.source.member.id
}

// EndPull learns from the engine's usage whether the prefix arrived. It comes before Finish.
func (v *Reservation) EndPull(verdict monitor.Verdict, usage openai.Usage) (result PullResult) {
	w, source := v.member, &v.source
	if source.member == nil {
		return result
	}
	w.model.locked(func() {
		source.stalled = verdict == monitor.Silent && !v.prefilled
		if v.Pull != nil {
			result = v.judgePull(usage)
		}
		if result.Outcome != PullDelivered {
			v.result.PullMissed()
		}
		arrived := result.Delivered > 0
		missed := source.stalled || (result.Outcome == PullMissed && source.linked && v.result.ShowsReuse && !v.Target.Worker.UpperBound)
		if !arrived && (!missed || source.member.Health != pool.Healthy) {
			return
		}
		for _, ends := range [][2]*member{{w, source.member}, {source.member, w}} {
			ends[0].monitor.Pulled(v.router.now(), v.result.Booked, ends[1].id, arrived)
			ends[0].act()
		}
	})
	return result
}

func (v *Reservation) judgePull(usage openai.Usage) PullResult {
	result := PullResult{Source: v.Pull.Source.ID, Rank: v.Pull.Rank, Tokens: v.Pull.Tokens, Outcome: PullUnknown}
	switch {
	case v.source.stalled:
		result.Outcome = PullStalled
	case usage.HasCached:
		result.Delivered, result.Outcome = min(max(usage.Cached-v.CachedTokens, 0), result.Tokens), PullMissed
		if 2*result.Delivered > result.Tokens {
			result.Outcome = PullDelivered
		}
	}
	return result
}
