package scheduler

import (
	"math"
	"time"
)

// Totals are the sums over some ranks from which the means in a price come.
type Totals struct {
	counts
	recentCount float64 // of bookings, fading, as of recentAt
	recentAt    time.Time
}

// The counts are the part of Totals that does not fade.
type counts struct{ Ranks, sequences, context, foreign int }

func (s *Rank) counts() counts {
	return counts{1, s.sequences(), s.own.Context + s.peers.Context, s.foreign}
}

func (c counts) plus(other counts, sign int) counts {
	return counts{c.Ranks + sign*other.Ranks, c.sequences + sign*other.sequences, c.context + sign*other.context, c.foreign + sign*other.foreign}
}

// Totals are those of the rank alone.
func (s *Rank) Totals() Totals {
	return Totals{s.counts(), s.recentCount, s.recentAt}
}

// Add counts other's ranks too.
func (t *Totals) Add(other Totals) { t.add(&other, 1) }

// Subtract undoes Add.
func (t *Totals) Subtract(other Totals) { t.add(&other, -1) }

func (t *Totals) add(other *Totals, sign int) {
	t.counts = t.plus(other.counts, sign)
	if other.recentCount == 0 {
		return
	}
	if other.recentAt.After(t.recentAt) {
		t.recentCount, t.recentAt = t.recent(other.recentAt), other.recentAt
	}
	t.recentCount += float64(sign) * other.recent(t.recentAt)
}

func (t *Totals) recent(now time.Time) float64 {
	return t.recentCount * math.Exp(-max(now.Sub(t.recentAt).Seconds(), 0)/recentSeconds)
}
