package scheduler

import (
	"math"
	"time"
)

// Speeds are in work a second. The work of each step is counted as an 8B model's on an H100 would
// be, so a worker does not seem slow just because it is busy or gets short prompts.
const (
	// It is that model's, and has so little weight that the first answers seen replace it.
	initialSpeed   = 40000
	initialSeconds = 0.05

	stepWork    = 240  // of a decode step, whatever is in it
	chunkTokens = 8192 // of prefill in one step

	// With each new sample, a rank keeps this much of its old ones. They also fade by a factor of e
	// in speedSeconds, so a worker that is avoided for being slow is tried again.
	speedKept    = 0.98
	speedSeconds = 30
)

// A meter is decaying sums of work and of the time that it took.
type meter struct {
	work, seconds float64
	at            time.Time
}

func (m *meter) speed() float64 {
	if m.seconds == 0 {
		return 0
	}
	return m.work / m.seconds
}

func (m *meter) left(now time.Time) float64 {
	return math.Exp(-max(now.Sub(m.at).Seconds(), 0) / speedSeconds)
}

func (m *meter) add(now time.Time, work, seconds, kept float64) {
	if m.at.IsZero() {
		m.at = now
	}
	kept *= m.left(now)
	m.work, m.seconds, m.at = m.work*kept+work, m.seconds*kept+max(seconds, 1e-6), now
}

// A pace is how fast one rank is at prefill or at decode.
type pace struct {
	meter
	// slowness is its time over the fleet's for the same work. It is exactly 1 until there is clear evidence.
	slowness float64
}

func (p *pace) compare(now time.Time, fleet *meter) {
	const priorSeconds, noise = 0.25, 1.1
	if p.seconds == 0 {
		return
	}
	left := p.left(now)
	p.slowness = (p.seconds*left + priorSeconds) / (p.work*left/fleet.speed() + priorSeconds)
	if p.slowness < noise && p.slowness > 1/noise {
		p.slowness = 1
	}
}

func (p *pace) learn(now time.Time, fleet *meter, work, seconds float64) {
	p.add(now, work, seconds, speedKept)
	fleet.add(now, work, seconds, 1-averageWeight)
	p.compare(now, fleet)
}

// Speeds is what a rank has been seen to do, in tokens a second. Each is 0 until it is known.
type Speeds struct {
	Prefill float64 // at the start of a prompt
	Decode  float64 // for one short sequence alone
}

// Speeds returns what has been learned of the rank.
func (s *Rank) Speeds() Speeds { return Speeds{s.prefill.speed(), s.decode.speed() / stepWork} }

// speed is the fleet's prefill speed for one rank.
func (e *estimates) speed() float64 { return e.prefill.speed() }

func (e *estimates) speedOf(rank *Rank) float64 { return e.speed() / rank.prefill.slowness }

// timeFor is how long some work takes at a speed, and at most an hour.
func timeFor(work, speed float64) time.Duration {
	return time.Duration(min(work/speed, 3600) * float64(time.Second))
}

// stepWork is the work of one decode step of the rank's sequences.
func (e *estimates) stepWork(rank *Rank) float64 {
	decoding := e.context(rank) - rank.prefillTokens()
	return stepWork + float64(rank.sequences()) + readRate*max(decoding, 0)
}

// learnFromFirstToken takes the time since the rank started on this prefill.
func (e *estimates) learnFromFirstToken(now time.Time, r *Reservation) {
	steps, start := float64(r.load.PrefillTokens)/chunkTokens, r.rank.since
	if !r.sentAt.Before(start) { // no earlier prefill shared its first step
		steps, start = steps+1, r.sentAt
	}
	r.rank.prefill.learn(now, &e.prefill, r.load.Prefill+steps*e.stepWork(r.rank), now.Sub(start).Seconds())
}

// An odometer sums what has happened on a rank, each part divided by the work of a step at the time. Between two
// readings, a sequence makes decode speed × (seconds − prefill / prefill speed) tokens, however the load has changed.
type odometer struct {
	seconds, prefill float64
	at               time.Time
}

// read brings a rank's odometer up to date, and adds the prefill that is probably done but has yet to
// end. It must be called before the rank's load changes.
func (e *estimates) read(now time.Time, rank *Rank) odometer {
	o := &rank.odometer
	if rank.own.Requests > 0 {
		o.seconds += max(now.Sub(o.at).Seconds(), 0) / e.stepWork(rank)
	}
	o.at = now
	reading := *o
	reading.prefill += e.replicas * (rank.own.Prefill - e.ownPrefillLeft(now, rank)) / e.stepWork(rank)
	return reading
}

// learnFromAnswer takes the time of a whole answer, or of a stream since its first token. It cannot
// tell prefill from decode, so it scales both speeds, each as far as it was expected to fill that time.
func (e *estimates) learnFromAnswer(now time.Time, r *Reservation, outputTokens int) {
	const (
		maxSurprise = 4 // a client that reads slowly must not condemn a worker
		fewTokens   = 4 // so few may all come with the first
	)
	rank, reading := r.rank, e.read(now, r.rank)
	prefillSpeed, decodeSpeed := e.speedOf(rank), e.decode.speed()/rank.decode.slowness
	tokens := float64(outputTokens) / float64(r.load.Sequences)
	if r.prefillEnd == Observed {
		tokens--
	}
	prefill, decode := max(reading.prefill-r.reading.prefill, 0)/prefillSpeed, tokens/decodeSpeed
	took := reading.seconds - r.reading.seconds
	if took <= 0 || (r.prefillEnd == Observed && tokens < fewTokens) {
		return
	}
	surprise := min(max(took/(prefill+decode), 1.0/maxSurprise), maxSurprise)
	// Requests that run together share the time, so each is only part of a sample.
	seconds := now.Sub(r.reading.at).Seconds() / float64(rank.own.Requests) / (prefill + decode)
	rank.decode.learn(now, &e.decode, seconds*decode*decodeSpeed/surprise, seconds*decode)
	if r.prefillEnd == Estimated {
		rank.prefill.learn(now, &e.prefill, seconds*prefill*prefillSpeed/surprise, seconds*prefill)
	}
}
