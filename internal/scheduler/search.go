package scheduler

import (
	"math"
	"slices"
	"sort"
	"time"
)

// A Search finds the ranks of some RankSets whose cost for one request could be the lowest.
// It only reads them. The zero value is ready for Start, and can be used again.
type Search struct {
	pricing   pricing
	prospects []Prospect
	steps     []step  // the nodes yet to open, as a heap
	found     []Found // the best first
	leftOut   order   // the best of all that has been passed over
	own       Prospect
}

// An order is a place in the ranking, or the earliest that some ranks could have.
type order struct {
	cost float64
	tie  uint64
}

func (a order) before(b order) bool { return a.cost < b.cost || (a.cost == b.cost && a.tie < b.tie) }

var lastPlace = order{math.Inf(1), math.MaxUint64}

type step struct {
	order
	node            *setNode
	prospect, depth int32
}

// Found is a rank that a Search has found.
type Found struct {
	ID int
	order
}

// An Examiner knows each rank better than its set does.
type Examiner interface {
	// Narrow lowers a prospect to what the rank has of the prompt.
	Narrow(id int, prospect *Prospect)
	// Wants is false of a rank that is to be passed over.
	Wants(id int) bool
}

// Start begins a search for candidates or for senders. It needs demand.AllCandidates,
// and every rank that has the request's adapter among those listed.
func (q *Search) Start(s *Scorer, now time.Time, demand *Demand, listed []Candidate, forSenders bool) {
	fleet, load := s.fleet, s.surveyLoad(demand, nil)
	q.pricing = pricing{
		scorer: s, now: now, seconds: s.bounder.secondsAt(now), demand: demand, forSenders: forSenders,
		load: load, adapter: surveyAdapter(now, demand.Adapter, listed, nil),
		means:    means{fleet.meanOutput * float64(demand.Prompts*demand.Choices), fleet.meanPrompt, 1 / load.meanContext},
		pullRate: fleet.fleetRate(now, Pull), splitRate: fleet.fleetRate(now, Split),
	}
	q.prospects, q.steps, q.found, q.leftOut = q.prospects[:0], q.steps[:0], q.found[:0], lastPlace
}

// Add has the search cover a set that is not empty. The prospect must be true of each of its ranks that is wanted.
func (q *Search) Add(set *RankSet, prospect Prospect) {
	q.prospects = append(q.prospects, prospect)
	q.push(step{order{cost: q.pricing.lowest(&set.root.bound, &prospect)}, &set.root, int32(len(q.prospects) - 1), 0})
}

// Find returns so many ranks, unless the sets have fewer. It is called once for each search.
func (q *Search) Find(count int, examiner Examiner) []Found {
	for len(q.steps) > 0 && q.admits(q.steps[0].order, count) {
		next := q.pop()
		for i := range next.node.members {
			q.examine(&next.node.members[i], &q.prospects[next.prospect], count, examiner)
		}
		q.pushChildren(next, count)
	}
	return q.found
}

// IsOver reports whether every rank that is wanted has been found.
func (q *Search) IsOver() bool { return q.leftOut == lastPlace }

// IsBehind reports whether a scored candidate ranks ahead of every rank that has not been found.
func (q *Search) IsBehind(c *Candidate) bool { return order{c.Cost.Total(), c.tie}.before(q.leftOut) }

// admits reports whether a place is among the best so far. If not, whatever has it is left out.
func (q *Search) admits(o order, count int) bool {
	if len(q.found) < count || (count > 0 && o.before(q.found[count-1].order)) {
		return true
	}
	q.leaveOut(o)
	return false
}

func (q *Search) leaveOut(o order) {
	if o.before(q.leftOut) {
		q.leftOut = o
	}
}

func (q *Search) pushChildren(parent step, count int) {
	p, bit := &q.pricing, uint64(1)<<(63-parent.depth)
	for side, child := range parent.node.children {
		if child == nil {
			continue
		}
		o := order{p.lowest(&child.bound, &q.prospects[parent.prospect]), parent.tie | (uint64(side)*bit^p.scorer.tieTarget(p.demand))&bit}
		if q.admits(o, count) {
			q.push(step{o, child, parent.prospect, parent.depth + 1})
		}
	}
}

// examine takes ever closer bounds, each dearer to come by than the one before.
func (q *Search) examine(member *setMember, prospect *Prospect, count int, examiner Examiner) {
	p := &q.pricing
	o := order{p.lowest(&member.bound, prospect), p.scorer.tie(p.demand, member.hash)}
	if !q.admits(o, count) {
		return
	}
	q.own = *prospect
	if examiner.Narrow(member.id, &q.own); q.own != *prospect {
		o.cost = p.lowest(&member.bound, &q.own)
	}
	if !q.admits(o, count) || !examiner.Wants(member.id) {
		return
	}
	current := p.currentBound(member.rank)
	if o.cost = p.lowest(&current, &q.own); !q.admits(o, count) {
		return
	}
	if len(q.found) == count {
		q.leaveOut(q.found[count-1].order)
		q.found = q.found[:count-1]
	}
	at := sort.Search(len(q.found), func(i int) bool { return o.before(q.found[i].order) })
	q.found = slices.Insert(q.found, at, Found{member.id, o})
}

// push and pop are container/heap's, which would allocate for each step.
func (q *Search) push(next step) {
	at := len(q.steps)
	q.steps = append(q.steps, next)
	for ; at > 0 && next.before(q.steps[(at-1)/2].order); at = (at - 1) / 2 {
		q.steps[at] = q.steps[(at-1)/2]
	}
	q.steps[at] = next
}

func (q *Search) pop() step {
	end := len(q.steps) - 1
	first, moved, at := q.steps[0], q.steps[end], 0
	for child := 1; child < end; at, child = child, 2*child+1 {
		if child+1 < end && q.steps[child+1].before(q.steps[child].order) {
			child++
		}
		if !q.steps[child].before(moved.order) {
			break
		}
		q.steps[at] = q.steps[child]
	}
	q.steps[at] = moved
	q.steps = q.steps[:end]
	return first
}
