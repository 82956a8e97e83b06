// Package scheduler chooses among workers and keeps account of their load.
//
// It is a deterministic state machine that is handed the time. Score only reads,
// and may run in many goroutines at once; every other call needs the Scheduler to itself.
package scheduler

import (
	"fmt"
	"slices"
	"time"
)

// Policy is a rule for choosing a worker.
type Policy string

// The policies. Only PolicyCost queues; the others are there to compare it with.
const (
	PolicyCost          Policy = "cost"
	PolicyOverlap       Policy = "overlap"
	PolicyLeastRequests Policy = "least-requests"
	PolicyRoundRobin    Policy = "round-robin"
)

// Policies lists them all, the default first.
var Policies = []Policy{PolicyCost, PolicyOverlap, PolicyLeastRequests, PolicyRoundRobin}

// ParsePolicy checks a policy's name.
func ParsePolicy(name string) (Policy, error) {
	if !slices.Contains(Policies, Policy(name)) {
		return "", fmt.Errorf("policy %q is unknown; use cost, overlap, least-requests or round-robin", name)
	}
	return Policy(name), nil
}

// Config tunes a Scheduler.
type Config struct {
	Policy Policy // empty means PolicyCost
	// These two belong to PolicyOverlap: the weight of prefill against active
	// tokens, and how far the choice may stray from the lowest cost (0: never).
	OverlapWeight, Temperature float64
}

const (
	// The speed starts at an 8B model's on an H100, with so little weight that the first tokens seen replace it.
	initialSpeed   = 40000
	initialSeconds = 0.05
	initialOutput  = 256
	averageWeight  = 0.005
)

// Scheduler holds what the slots of one model have in common.
type Scheduler struct {
	config   Config
	bookings uint64

	// Decaying sums over observed first tokens. Their ratio is the prefill speed.
	prefillWork, prefillSeconds float64
	meanOutput, meanPrompt      float64
}

// New returns a scheduler with no load.
func New(config Config) *Scheduler {
	if config.Policy == "" {
		config.Policy = PolicyCost
	}
	return &Scheduler{
		config:      config,
		prefillWork: initialSpeed * initialSeconds, prefillSeconds: initialSeconds,
		meanOutput: initialOutput,
	}
}

// speed is one worker's prefill work per second.
func (s *Scheduler) speed() float64 { return s.prefillWork / s.prefillSeconds }

// PrefillEnd says how the scheduler learns that a request's prefill is over.
type PrefillEnd uint8

// The ways that a prefill ends.
const (
	Observed  PrefillEnd = iota // a streamed first token, from which speed is learned
	Estimated                   // nothing shows, so the charge ends when it should have
	Declared                    // an external scheduler says so, at a time that proves nothing
)

// Demand is what a request asks of whichever worker gets it.
type Demand struct {
	PromptTokens int // summed over a batch
	Prompts      int // at least 1
	Choices      int // sequences for each prompt; at least 1
	// Sharers counts the requests in flight that contain the deepest block that any worker matches.
	Sharers    int
	Adapter    string // its engine-side name; empty for the base model
	Hash       uint64 // of the prompt; breaks ties
	PrefillEnd PrefillEnd
}

// A Reservation is one request's load on one slot.
type Reservation struct {
	slot     *Slot // nil once released
	position int   // in slot.reservations

	load        Load // its Prefill parts are 0 once the prefill is over
	prefillEnd  PrefillEnd
	estimatedAt time.Time
	adapter     string
	unkeyed     int // tokens
}

// Book puts a request's load on the candidate's slot.
func (s *Scheduler) Book(now time.Time, demand *Demand, chosen *Candidate) *Reservation {
	slot := chosen.Slot
	r := &Reservation{
		slot: slot, position: len(slot.reservations), prefillEnd: demand.PrefillEnd, adapter: demand.Adapter,
		unkeyed: chosen.UnkeyedTokens,
		load: Load{
			Requests:      1,
			Sequences:     demand.Prompts * demand.Choices,
			Context:       demand.PromptTokens * demand.Choices,
			Prefill:       chosen.Prefill,
			PrefillTokens: demand.PromptTokens - chosen.CachedTokens,
		},
	}
	if demand.PrefillEnd == Estimated {
		seconds := (s.queued(now, slot) + chosen.Prefill) / s.speed()
		r.estimatedAt = now.Add(time.Duration(min(seconds, 3600) * float64(time.Second)))
	}
	if slot.own.Prefill == 0 {
		slot.since = now
	}
	s.bookings++
	s.meanPrompt += (float64(demand.PromptTokens/demand.Prompts) - s.meanPrompt) * max(averageWeight, 1/float64(s.bookings))
	slot.lastBooking = s.bookings
	work, requests := slot.recent(now)
	slot.recentWork, slot.recentCount, slot.recentAt = work+chosen.Prefill, requests+1, now
	slot.reservations = append(slot.reservations, r)
	slot.touchAdapter(demand.Adapter)
	slot.derive()
	return r
}

// EndPrefill lifts a request's prefill charge. Later calls do nothing.
func (s *Scheduler) EndPrefill(now time.Time, r *Reservation) {
	if r.slot == nil || r.load.Prefill == 0 {
		return
	}
	if r.prefillEnd == Observed {
		s.prefillWork = s.prefillWork*(1-averageWeight) + r.load.Prefill
		s.prefillSeconds = s.prefillSeconds*(1-averageWeight) + max(now.Sub(r.slot.since).Seconds(), 1e-6)
	}
	r.load.Prefill, r.load.PrefillTokens, r.slot.since = 0, 0, now
	r.slot.derive()
}

// Release ends a reservation. Later calls do nothing. outputTokens is for all of its sequences, and 0 if unknown.
func (s *Scheduler) Release(r *Reservation, outputTokens int) {
	slot := r.slot
	if slot == nil {
		return
	}
	if outputTokens > 0 {
		s.meanOutput += (float64(outputTokens)/float64(r.load.Sequences) - s.meanOutput) * averageWeight
	}
	last := len(slot.reservations) - 1
	slot.reservations[r.position] = slot.reservations[last]
	slot.reservations[r.position].position = r.position
	slot.reservations[last] = nil
	if slot.reservations = slot.reservations[:last]; last == 0 && cap(slot.reservations) > 256 {
		slot.reservations = nil
	}
	r.slot = nil
	slot.touchAdapter(r.adapter)
	slot.derive()
}

// Advance ends those of a slot's estimated prefills that are due.
func (s *Scheduler) Advance(now time.Time, slot *Slot) {
	if slot.own.Prefill == 0 {
		return
	}
	for _, r := range slot.reservations {
		if r.prefillEnd == Estimated && !r.estimatedAt.After(now) {
			s.EndPrefill(now, r)
		}
	}
}

// OwnLoad is this replica's load on a slot, as other replicas should count it.
func (s *Scheduler) OwnLoad(now time.Time, slot *Slot) Load {
	load := slot.own
	load.Prefill = s.ownPrefillLeft(now, slot)
	return load
}

// ownPrefillLeft assumes that the slot has worked at the usual speed since its
// last first token, but never that it has finished.
func (s *Scheduler) ownPrefillLeft(now time.Time, slot *Slot) float64 {
	if slot.own.Prefill == 0 {
		return 0
	}
	return max(slot.own.Prefill-s.speed()*max(now.Sub(slot.since).Seconds(), 0), slot.own.Prefill/10)
}

// queued is the prefill work that a new request would wait behind.
func (s *Scheduler) queued(now time.Time, slot *Slot) float64 {
	return s.ownPrefillLeft(now, slot) + slot.peers.Prefill + slot.held
}
