package scheduler

import "time"

// SplitMode says when a request's prefill runs on another worker than its decode. Empty means SplitNever.
type SplitMode string

// The modes. Only SplitAuto looks at the cost; the others are there to compare it with.
const (
	SplitAuto   SplitMode = "auto"
	SplitAlways SplitMode = "always"
	SplitNever  SplitMode = "never"
)

// Way is how a rank comes by the part of a prompt that it lacks.
type Way uint8

// The ways.
const (
	Compute Way = iota
	Pull        // it copies a prefix from another rank, and computes the rest
	Split       // another rank computes the prompt, and hands it over
)

// Sources are the other ranks that a candidate could get KV from.
type Sources struct {
	Sender    *Candidate // the prefill leg of a split, priced by ScoreSenders; nil for none
	MustSplit bool

	PullTokens       int     // that another rank holds past the candidate's CachedTokens
	PrefillAfterPull float64 // as Candidate.Prefill
}

const (
	// Until transfers have been timed, a token is taken to move in this share of the time that computing it takes.
	initialTransferRate = 0.2
	transferSetup       = 600 // work, whatever the size

	// A wait for a sender delays all that is behind it too, so a decode worker takes the overflow before the wait is long.
	senderWaitRate = 3
	copyRate       = 4 // a second copy takes cache from everyone, but for what was empty
)

// ScoreSenders sets the cost of each rank that could run the prefill leg for the candidates.
func (s *Scorer) ScoreSenders(now time.Time, demand *Demand, senders, candidates []Candidate) {
	if s.config.Policy != PolicyCost {
		s.Score(now, demand, senders)
		return
	}
	// The price of recomputing is the same for both legs, or it alone would decide between them.
	load, adapter := s.surveyLoad(demand, candidates), surveyAdapter(now, demand.Adapter, senders, demand.AllSenders)
	for i := range senders {
		c := &senders[i]
		c.tie = s.tie(demand, c.Rank.hash)
		c.Cost = s.cost(now, demand, c, &load)
		c.Cost.Queue *= senderWaitRate
		c.Cost.Decode = 0 // nothing decodes there
		if demand.Adapter != "" {
			c.Cost.Adapter = adapter.charge(now, c)
		}
	}
}

// chooseWay lowers the cost of a candidate that has been priced for computing, if a transfer does better.
func (s *Scorer) chooseWay(now time.Time, demand *Demand, c *Candidate, load *loadSurvey) {
	if c.Sources.PullTokens > 0 {
		s.considerPull(now, demand, c, load)
	}
	if c.Sources.Sender == nil {
		return
	}
	cost := s.costWithPrefill(now, demand, c, 0, load)
	cost.Transfer = s.fleet.transferWork(now, c.Rank, Split, demand.PromptTokens-c.CachedTokens) + c.Sources.Sender.Cost.Total()
	// Prefill on a decode worker also stalls requests that have yet to come, so its time there counts twice.
	c.Cost.Decode += c.Work()
	if c.Sources.MustSplit || cost.Total() < c.Cost.Total() {
		c.Way, c.Cost = Split, cost
	}
}

func (s *Scorer) considerPull(now time.Time, demand *Demand, c *Candidate, load *loadSurvey) {
	tokens, left := c.Sources.PullTokens, c.Sources.PrefillAfterPull
	transfer := s.fleet.transferWork(now, c.Rank, Pull, tokens)
	if transfer >= (c.Prefill-left)*c.Rank.prefill.slowness {
		return
	}
	c.Way = Pull
	// Where the copy would push out live prefixes, a pull must not draw the request. If it goes there all the
	// same, computing would fill the very same blocks.
	if !s.fleet.hasRoomFor(c) {
		return
	}
	cost := s.costWithPrefill(now, demand, c, left, load)
	cost.Transfer = (1 + copyRate*c.Rank.filled()) * transfer
	if cost.Total() < c.Cost.Total() {
		c.Cost = cost
	}
}

func (s *Scorer) costWithPrefill(now time.Time, demand *Demand, c *Candidate, prefill float64, load *loadSurvey) Cost {
	changed := *c
	changed.Prefill = prefill
	return s.cost(now, demand, &changed, load)
}

// Work is the prefill that a scored candidate's own rank would do.
func (c *Candidate) Work() float64 {
	switch c.Way {
	case Pull:
		return c.Sources.PrefillAfterPull
	case Split:
		return 0
	default:
		return c.Prefill
	}
}

// Prefiller is the candidate that would compute the prompt: a scored one itself, or its sender.
func (c *Candidate) Prefiller() *Candidate {
	if c.Way == Split {
		return c.Sources.Sender
	}
	return c
}

// movedTokens is how much of the prompt a scored candidate would get from another rank.
func (c *Candidate) movedTokens(demand *Demand) int {
	switch c.Way {
	case Pull:
		return c.Sources.PullTokens
	case Split:
		return demand.PromptTokens - c.CachedTokens
	default:
		return 0
	}
}

// links holds the tokens that have moved, and the time that took. Pulls go through host memory, so they are timed apart.
type links struct{ pull, split meter }

func (l *links) of(way Way) *meter {
	if way == Pull {
		return &l.pull
	}
	return &l.split
}

// transferWork is the prefill work that the fleet's mean rank does in the time of a transfer. What a rank has shown
// fades into what the fleet has, and that into the initial rate, so a link that was slow is tried again.
func (e *estimates) transferWork(now time.Time, to *Rank, way Way, tokens int) float64 {
	return transferWorkAt(e.rateOver(now, to.links.of(way), e.fleetRate(now, way)), tokens)
}

func transferWorkAt(rate float64, tokens int) float64 { return transferSetup + rate*float64(tokens) }

func (e *estimates) fleetRate(now time.Time, way Way) float64 {
	return e.rateOver(now, e.links.of(way), initialTransferRate)
}

func (e *estimates) rateOver(now time.Time, link *meter, prior float64) float64 {
	if link.work == 0 {
		return prior
	}
	left := link.left(now)
	return blendRate(prior, link.seconds*left*e.speed(), link.work*left)
}

// blendRate is the work for each token, once so many have been seen to take so much.
func blendRate(prior, work, tokens float64) float64 {
	const priorTokens = 8192
	return (work + prior*priorTokens) / (tokens + priorTokens)
}

// timeTransfer takes the time to a first token, less what the rank would have needed with the KV in place.
func (e *estimates) timeTransfer(now time.Time, r *Reservation) {
	const steps = 2 // the one under way, and its own
	work := r.workAhead + steps*e.stepWork(r.rank) + transferSetup
	r.timed = meter{work: float64(r.incoming), seconds: now.Sub(r.sentAt).Seconds() - work/e.speedOf(r.rank)}
}

// learnFromTransfer waits for the end of the request, since only its usage shows whether anything moved.
func (e *estimates) learnFromTransfer(now time.Time, r *Reservation) {
	if r.timed.work > 0 {
		r.rank.links.of(r.way).add(now, r.timed.work, r.timed.seconds, speedKept)
		e.links.of(r.way).add(now, r.timed.work, r.timed.seconds, speedKept)
	}
}

// TransferMissed says, before Release, that the rank computed what it should have been sent. Its time then teaches nothing.
func (r *Reservation) TransferMissed() { r.timed = meter{} }
