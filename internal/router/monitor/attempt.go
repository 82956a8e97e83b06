package monitor

import (
	"cmp"
	"net/http"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
)

// Attempt is one request on one worker, from when it is sent.
type Attempt struct {
	Endpoint  openai.Endpoint
	Hash      uint64 // of the prompt
	BodyBytes int
	Work      float64 // its prefill, as scheduler.PrefillWork measures it
	Streamed  bool
	Prefill   bool // it is the prefill leg of a split, and ends at its first token
	Pulls     bool // it may copy much of Work instead, so its time says nothing of the pace
	MaxTokens int  // for all its choices; 0 if unknown
	Pinned    bool // it had no choice of worker, so its failure may be the sender's doing
	Trial     bool // it tries whether an ejected worker has recovered
	// Earlier are the failed attempts at the same request. If this one does better, their workers are to blame.
	Earlier []*Attempt

	// The owner sets these before it ends the attempt, if the worker answered with an error.
	Status  int
	Message []byte

	// Ejected is set if the worker was ejected for this attempt.
	Ejected bool
	// FoundNoRoute is set as it ends, if the worker does not have its route.
	FoundNoRoute bool

	monitor                  *Monitor
	sent, firstOutput, ended time.Time
	paused                   bool
	resumed                  time.Time // zero unless it has been paused
	verdict                  Verdict
	blamed                   bool
	signature                uint64 // of Status and Message
}

// SetPaused says whether the owner has stopped reading the answer.
func (a *Attempt) SetPaused(now time.Time, paused bool) { a.paused, a.resumed = paused, now }

// listenedFor is how long the owner has been reading without a pause.
func (a *Attempt) listenedFor(now time.Time) time.Duration {
	if a.paused {
		return 0
	}
	return now.Sub(cmp.Or(a.resumed, a.sent))
}

// isLike reports whether two attempts with one prompt probably ask for the same.
func (a *Attempt) isLike(other *Attempt) bool {
	return a.Endpoint == other.Endpoint && a.BodyBytes == other.BodyBytes && a.Streamed == other.Streamed && a.MaxTokens == other.MaxTokens
}

func (a *Attempt) hasOutput() bool { return !a.firstOutput.IsZero() }

// asksForLess is true of the two ways in which engines say that their queue is full.
func (a *Attempt) asksForLess() bool {
	return a.verdict == Overloaded || a.Status == http.StatusServiceUnavailable
}

// signatureOf is the same for errors that differ only in their numbers.
func signatureOf(status int, message []byte) uint64 {
	const prime, longest = 0x100000001B3, 512
	hash := uint64(status)
	for _, c := range message[:min(len(message), longest)] {
		if c-'0' >= 10 {
			hash = (hash ^ uint64(c)) * prime
		}
	}
	return hash
}
