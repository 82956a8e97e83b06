package pool

import (
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/scheduler"
)

const (
	// A shorter prompt is cheap to compute again, and is never taken for a run.
	minRunTokens = 1024
	// A chat template ends a prompt with a few tokens that the next turn may not repeat.
	templateTokens = 32

	// Traffic is agents' when this share of all prompt tokens comes back within agentPause.
	agentShare = 0.7
	agentPause = 30 * time.Second

	runLife      = 10 * time.Minute
	peerTurnLife = 2 * time.Minute // of another replica's turn whose end is never heard of
	maxRuns      = 1 << 14
	maxUntold    = 1024
)

// TurnState is how far a turn has come.
type TurnState uint8

// The states of a turn.
const (
	TurnBooked TurnState = iota
	TurnAnswered
	TurnFailed
	TurnOutgrown // its run has left the rank, and the next turn is held
)

// A Turn is the latest request of a run: of a conversation, each of whose prompts extends the one before.
// Replicas tell each other of their turns, since a run's next one may reach any of them.
type Turn struct {
	Worker string
	Rank   int
	State  TurnState
	scheduler.Owner

	Tip      block.Key     // the block, near its prompt's end, by which the next turn is known
	Previous block.Key     // the tip that it continues; 0 in a run's first turn
	Pause    time.Duration // since the previous turn's answer
	Tokens   int
	// Its first Shared tokens, which end with the block Root, were cached before the run began. Other runs probably have them too.
	Root   block.Key
	Shared int
	// Overflow says that it was let in although no rank had room for it.
	Overflow bool
}

type run struct {
	Turn
	rank     *Rank
	bookedAt time.Time
	since    time.Time // when it was booked, or answered
	isPeers  bool
	isLive   bool // it is in flight or expected back, and counts in its rank's live tokens
}

func (r *run) ownTokens() int { return r.Tokens - r.Shared }

func (r *run) leave() {
	if r.isLive {
		r.isLive = false
		r.rank.liveTokens -= r.ownTokens()
	}
}

// runs follows the runs of all replicas. It needs no id from any client.
type runs struct {
	byTip    map[block.Key]*run
	byAge    []*run // oldest first
	outgrown []*run
	untold   []Turn

	answered, continued float64 // decaying sums of prompt tokens
	pauses              [256]time.Duration
	pauseCount          int
	usualPause          time.Duration // covers nearly all pauses
}

// liveFor is how long after its answer a run still needs its room in a cache.
func (t *runs) liveFor() time.Duration { return min(t.usualPause, 2*agentPause) }

// knownPause is 0 until enough pauses have been seen.
func (t *runs) knownPause() time.Duration {
	if t.pauseCount <= 32 {
		return 0
	}
	return t.usualPause
}

// areAgents is slower to say no than yes, since a no lets every held run in at once.
func (t *runs) areAgents(were bool) bool {
	if were {
		return t.continued > (agentShare-0.1)*t.answered
	}
	return t.continued > agentShare*t.answered
}

// previousOf returns the run that a request continues, or nil.
func (t *runs) previousOf(request *Request) *run {
	for _, keys := range request.Prompts[0].Keys {
		for _, key := range slices.Backward(keys) {
			if r := t.byTip[key]; r != nil {
				return r
			}
		}
	}
	return nil
}

func (t *runs) apply(now time.Time, rank *Rank, turn Turn, isPeers bool) {
	if !isPeers && len(t.untold) < maxUntold {
		t.untold = append(t.untold, turn)
	}
	current := t.byTip[turn.Tip]
	switch {
	case turn.State == TurnBooked:
		t.start(&run{Turn: turn, rank: rank, bookedAt: now, since: now, isPeers: isPeers, isLive: true})
	case turn.State == TurnAnswered:
		const kept = 0.995
		t.answered, t.continued = t.answered*kept+float64(turn.Tokens), t.continued*kept
		if current != nil && current.rank == rank {
			current.State, current.since = TurnAnswered, now
		}
	case current == nil || current.rank != rank:
	case turn.State == TurnOutgrown && current.State != TurnOutgrown:
		current.leave()
		current.State, current.since, t.outgrown = TurnOutgrown, now, append(t.outgrown, current)
	case turn.State == TurnFailed && current.State == TurnBooked:
		t.drop(current)
	}
}

func (t *runs) start(r *run) {
	if previous := t.byTip[r.Previous]; previous != nil {
		t.drop(previous)
		if r.Tokens > previous.Tokens { // and so is no retry
			t.notePause(r.Pause, previous.Tokens)
		}
	}
	if twin := t.byTip[r.Tip]; twin != nil {
		t.drop(twin)
	}
	if t.byTip == nil {
		t.byTip = map[block.Key]*run{}
	}
	t.byTip[r.Tip], t.byAge = r, append(t.byAge, r)
	r.rank.runs, r.rank.liveTokens = append(r.rank.runs, r), r.rank.liveTokens+r.ownTokens()
	if r.Overflow {
		r.rank.overflowUntil = r.since.Add(t.liveFor() * 7 / 10)
	}
	t.expire(r.since)
}

func (t *runs) notePause(pause time.Duration, tokens int) {
	if pause <= agentPause {
		t.continued += float64(tokens)
	}
	t.pauses[t.pauseCount%len(t.pauses)] = pause
	t.pauseCount++
	if t.pauseCount%16 == 1 {
		sorted := slices.Sorted(slices.Values(t.pauses[:min(t.pauseCount, len(t.pauses))]))
		t.usualPause = max(sorted[len(sorted)*95/100]*3/2, time.Second)
	}
}

func (t *runs) drop(r *run) {
	r.leave()
	if t.byTip[r.Tip] == r {
		delete(t.byTip, r.Tip)
	}
}

func (t *runs) expire(now time.Time) {
	for len(t.byAge) > 0 && (len(t.byAge) > maxRuns || now.Sub(t.byAge[0].bookedAt) > runLife) {
		t.drop(t.byAge[0])
		t.byAge[0], t.byAge = nil, t.byAge[1:]
	}
}

// awaitingRoom lists the runs whose next turn some replica holds.
func (t *runs) awaitingRoom(now time.Time) []*run {
	t.outgrown = slices.DeleteFunc(t.outgrown, func(r *run) bool { return t.byTip[r.Tip] != r || now.Sub(r.since) > DefaultQueueWait })
	return t.outgrown
}

func (t *runs) hasLapsed(now time.Time, r *run) bool {
	if r.State == TurnAnswered {
		return now.Sub(r.since) >= t.liveFor()
	}
	return r.isPeers && now.Sub(r.since) >= peerTurnLife
}

// TakeTurns returns what the other replicas have yet to be told of this one's turns.
func (p *Pool) TakeTurns() []Turn {
	turns := p.admission.runs.untold
	p.admission.runs.untold = nil
	return turns
}

// PeerTurn takes a turn that another replica has on a rank.
func (p *Pool) PeerTurn(now time.Time, rank *Rank, turn Turn) {
	if p.queue.IsOn() && !rank.Worker.removed && turn.Tip != 0 {
		p.admission.runs.apply(now, rank, turn, true)
	}
}

// startTurn follows a request that has just been booked.
func (a *admission) startTurn(now time.Time, r *Reservation) {
	if !r.entry.isTurn {
		return
	}
	keys, size, length := r.keys(0), r.Target.Worker.BlockSize, r.request.Prompts[0].Length
	turn := Turn{Worker: r.Worker, Rank: r.Rank, Owner: r.request.owner(), Pause: r.entry.pause, Tokens: length, Overflow: !r.entry.fits}
	depth := min(len(keys), (length-templateTokens)/size)
	if previous := r.entry.previous; previous != nil {
		turn.Previous, turn.Root, turn.Shared = previous.Tip, previous.Root, min(previous.Shared, length)
	} else if shared := r.AvailableTokens / size; shared >= depth {
		return // its tip would be in a prefix that other runs start with
	} else if shared > 0 {
		turn.Root, turn.Shared = keys[shared-1], shared*size
	}
	if depth > 0 {
		turn.Tip = keys[depth-1]
		r.turn = turn
		a.runs.apply(now, r.rank, turn, false)
	}
}

func (a *admission) endTurn(now time.Time, r *Reservation, computed bool) {
	if r.turn.Tip == 0 {
		return
	}
	r.turn.State = TurnFailed
	if computed {
		r.turn.State = TurnAnswered
	}
	a.runs.apply(now, r.rank, r.turn, false)
}
