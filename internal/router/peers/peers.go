// Package peers keeps what router replicas tell each other: their load, and the orders to drain.
//
// A Table is a deterministic state machine that is handed the time. It is not safe for concurrent use.
package peers

import (
	"maps"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/scheduler"
)

const (
	// Life is how long a replica counts as alive after its last message.
	Life = 3 * time.Second
	// A replica shares its load whenever that changes, and its whole state this often.
	shareInterval = time.Second
	maxReplicas   = 256
)

// Loads has the load on each rank that has any.
type Loads map[index.RankID]scheduler.Load

// State is one replica's message to the others. It is absolute, so the next repairs a lost one.
type State struct {
	Replica string
	Version uint64
	Loads   Loads
	Drains  map[string]Drain // by worker id; left out of most messages
	Turns   []pool.Turn      // those since the last message; the one part that is not absolute
}

type peer struct {
	version uint64
	heard   time.Time // by our own clock
	loads   Loads
}

// Table is one replica's view of the others.
type Table struct {
	self   string
	peers  map[string]peer
	drains map[string]Drain

	keepUntil time.Time // no drain expires before

	version  uint64
	shared   Loads
	sharedAt time.Time // of the whole state
}

// New returns the table of a replica that knows no other.
func New(self string) *Table {
	return &Table{self: self, peers: map[string]peer{}, drains: map[string]Drain{}}
}

// Names lists the other replicas that are alive.
func (t *Table) Names() []string { return slices.Sorted(maps.Keys(t.peers)) }

// Alone is true while no other replica is alive.
func (t *Table) Alone() bool { return len(t.peers) == 0 }

// Load is what all other replicas have booked on a rank.
func (t *Table) Load(rank index.RankID) (sum scheduler.Load) {
	for _, p := range t.peers {
		sum.Add(p.loads[rank])
	}
	return sum
}

// ShareSoon makes the whole state due.
func (t *Table) ShareSoon() { t.sharedAt = time.Time{} }

// IsDue reports whether the whole state must be shared, whether or not it has changed.
func (t *Table) IsDue(now time.Time) bool { return now.Sub(t.sharedAt) >= shareInterval }

// Share takes this replica's load and latest turns, and returns the message to send, if one is needed.
func (t *Table) Share(now time.Time, loads Loads, turns ...pool.Turn) (State, bool) {
	due := t.IsDue(now)
	if !due && len(turns) == 0 && maps.Equal(loads, t.shared) {
		return State{}, false
	}
	t.version++
	t.shared = loads
	state := State{Replica: t.self, Version: t.version, Loads: loads, Turns: turns}
	if due {
		t.sharedAt, state.Drains = now, maps.Clone(t.drains)
	}
	return state, true
}

// Changes lists what a message has changed.
type Changes struct {
	Loads  []index.RankID
	Drains []string // by worker id
}

// Receive takes another replica's message, and reports whether it was news.
func (t *Table) Receive(now time.Time, state State, present Presence) (changed Changes, news bool) {
	old, known := t.peers[state.Replica]
	if state.Replica == t.self || (known && state.Version <= old.version) || (!known && len(t.peers) >= maxReplicas) {
		return Changes{}, false
	}
	t.peers[state.Replica] = peer{version: state.Version, heard: now, loads: state.Loads}
	if !known {
		t.ShareSoon() // a newcomer needs our state before it turns ready
	}
	for id, drain := range state.Drains {
		last := t.drains[id]
		if t.receiveDrain(now, id, drain, present); t.drains[id] != last {
			changed.Drains = append(changed.Drains, id)
		}
	}
	kept := 0
	for rank, load := range state.Loads {
		last, had := old.loads[rank]
		if had {
			kept++
		}
		if load != last {
			changed.Loads = append(changed.Loads, rank)
		}
	}
	for rank := range old.loads {
		if kept == len(old.loads) {
			break
		}
		if _, has := state.Loads[rank]; !has {
			changed.Loads, kept = append(changed.Loads, rank), kept+1
		}
	}
	return changed, true
}

// Expire forgets silent replicas and obsolete drains, and reports whether any load went with them.
func (t *Table) Expire(now time.Time, present Presence) bool {
	if !now.Before(t.keepUntil) {
		maps.DeleteFunc(t.drains, func(id string, drain Drain) bool { return drain.isObsolete(now, id, present) })
	}
	before := len(t.peers)
	maps.DeleteFunc(t.peers, func(_ string, p peer) bool { return now.Sub(p.heard) > Life })
	return len(t.peers) < before
}
