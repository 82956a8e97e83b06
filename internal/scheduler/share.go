package scheduler

import (
	"cmp"
	"math"
	"slices"
)

// maxLag is the most work, about 25 seconds of one worker, that a tenant can be owed.
// It falls behind only while it waits for workers that the others do not need.
const maxLag = 1e6

// Owner is whose turn a request takes. The zero value is one anonymous tenant of weight 1.
type Owner struct {
	Tenant   string
	Weight   float64 // its share against the other tenants'; 0 means 1
	Priority int     // higher goes first, whatever the shares
}

// Share is the weight, with its default.
func (o Owner) Share() float64 {
	if o.Weight > 0 {
		return o.Weight
	}
	return 1
}

// An account is what one tenant has been served at one priority, as in start-time fair queueing.
type account struct {
	Owner
	served     float64 // work over weight; only differences between accounts mean anything
	meanOutput float64
}

// A flow is an account and the requests that wait on it.
type flow[T comparable] struct {
	account
	waiters []*waiter[T] // in order of service

	// These last for one walk.
	offered int     // leading waiters that were offered and stay
	tag     float64 // served, as if those had been sent
}

// A Charge is a booked request's predicted work on its tenant's account. The zero value is none.
type Charge struct {
	account   *account
	sequences float64
	perToken  float64 // the work of one output token
	output    float64 // predicted tokens, of all sequences
}

// Charge counts a booked request against its tenant, if others are waiting. What nobody else wanted is free.
func (q *Queue[T]) Charge(owner Owner, demand *Demand, r *Reservation) Charge {
	if math.IsInf(q.leastServed(owner.Priority), 1) {
		return Charge{}
	}
	f := q.flowOf(owner)
	if len(f.waiters) <= 1 && owner.Tenant != "" {
		r.rank.overtaker = r
	}
	a := &f.account
	for _, other := range q.flows {
		if other.Priority == a.Priority {
			other.served = max(other.served, a.served-maxLag/other.Share())
		}
	}
	charge := a.predict(demand)
	a.served += (r.load.Prefill + charge.work()) / a.Share()
	return charge
}

func (a *account) predict(demand *Demand) Charge {
	output := a.meanOutput
	if demand.MaxTokens > 0 {
		output = min(output, float64(demand.MaxTokens))
	}
	sequences := float64(demand.Prompts * demand.Choices)
	return Charge{
		account: a, sequences: sequences, output: sequences * output,
		perToken: 1 + readRate*float64(demand.PromptTokens/demand.Prompts),
	}
}

func (c Charge) work() float64 { return c.output * c.perToken }

// Settle replaces the predicted output with the real one. outputTokens is 0 if unknown.
func (c Charge) Settle(outputTokens int) {
	const newestWeight = 0.1
	if a, output := c.account, float64(outputTokens); a != nil && output > 0 {
		a.served += (output - c.output) * c.perToken / a.Share()
		a.meanOutput += (output/c.sequences - a.meanOutput) * newestWeight
	}
}

// flowOf finds or opens a flow. One that was idle starts level with the least served, so idling earns nothing.
func (q *Queue[T]) flowOf(owner Owner) *flow[T] {
	at := slices.IndexFunc(q.flows, func(f *flow[T]) bool { return f.Tenant == owner.Tenant && f.Priority == owner.Priority })
	if at < 0 {
		at = len(q.flows)
		q.flows = append(q.flows, &flow[T]{account: account{meanOutput: q.scheduler.fleet.meanOutput}})
	}
	f := q.flows[at]
	f.Owner = owner
	if len(f.waiters) > 0 {
		return f
	}
	if least := q.leastServed(owner.Priority); !math.IsInf(least, 1) {
		f.served = max(f.served, least)
	}
	return f
}

// leastServed is infinite if nothing waits at that priority.
func (q *Queue[T]) leastServed(priority int) float64 {
	least := math.Inf(1)
	for _, f := range q.flows {
		if f.Priority == priority && len(f.waiters) > 0 {
			least = min(least, f.served)
		}
	}
	return least
}

// closeIdleFlows drops the flows that have no waiter, and owe nothing to one.
func (q *Queue[T]) closeIdleFlows() {
	least := map[int]float64{}
	for _, f := range q.flows {
		if served, seen := least[f.Priority]; len(f.waiters) > 0 && (!seen || f.served < served) {
			least[f.Priority] = f.served
		}
	}
	q.flows = slices.DeleteFunc(q.flows, func(f *flow[T]) bool {
		served, contested := least[f.Priority]
		return len(f.waiters) == 0 && (!contested || f.served <= served)
	})
}

// compareTurns orders flows that each have a waiter left to offer. Between equals, the shorter flow goes first.
func compareTurns[T comparable](a, b *flow[T]) int {
	return cmp.Or(
		cmp.Compare(b.Priority, a.Priority), cmp.Compare(a.tag, b.tag), cmp.Compare(len(a.waiters), len(b.waiters)),
		a.waiters[a.offered].turn.Compare(b.waiters[b.offered].turn),
	)
}

// Displace makes room for one more request of an owner, and returns the waiter that it took out for that: the newest of the
// tenant that holds the most places for its weight, at the lowest priority. It takes none if that would be the owner's own.
func (q *Queue[T]) Displace(owner Owner) (shed T, found bool) {
	places := 1
	for _, f := range q.flows {
		if f.Tenant == owner.Tenant && f.Priority == owner.Priority {
			places += len(f.waiters)
		}
	}
	var heaviest *flow[T]
	priority, most := owner.Priority, float64(places)/owner.Share()
	for _, f := range q.flows {
		held := float64(len(f.waiters)) / f.Share()
		isOwn := f.Tenant == owner.Tenant && f.Priority == owner.Priority
		if held > 0 && !isOwn && (f.Priority < priority || (f.Priority == priority && held > most)) {
			heaviest, priority, most = f, f.Priority, held
		}
	}
	if heaviest == nil {
		return shed, false
	}
	shed = heaviest.waiters[len(heaviest.waiters)-1].request
	q.Remove(shed)
	return shed, true
}
