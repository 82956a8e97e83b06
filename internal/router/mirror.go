package router

import (
	"context"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	// An inbox past this weight drops what comes. That shows as a gap, which a snapshot fills.
	maxInboxWeight      = 1 << 18
	concurrentSnapshots = 4
	snapshotTimeout     = 30 * time.Second
	// A snapshot that takes longer than this makes way for the next, so that hung agents hold up no other.
	snapshotTurn = 2 * time.Second
)

// inbox keeps one worker's messages in order, so that a busy worker holds up no other.
type inbox struct {
	mu      sync.Mutex
	agent   string // the only one listened to
	letters []letter
	weight  int
	reading bool
}

// A letter is an update, or a heartbeat's position, which must not overtake the updates before it.
type letter struct {
	index.Update
	isPosition bool
}

func position(number int, rank worker.Rank) letter {
	return letter{index.Update{Source: index.Source{Rank: number}, Epoch: rank.Epoch, Sequence: rank.Sequence}, true}
}

func (b *inbox) listenTo(agent string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.agent = agent
}

// Update takes an agent's update, and returns at once. It never creates a worker.
func (r *Router) Update(agent string, update index.Update) {
	if w := r.member(update.Worker); w != nil {
		w.post(agent, letter{Update: update})
	}
}

func (w *member) post(agent string, l letter) {
	b := &w.inbox
	b.mu.Lock()
	defer b.mu.Unlock()
	if agent != b.agent || uint(l.Rank) >= uint(len(w.Ranks)) || b.weight > maxInboxWeight {
		return
	}
	b.letters, b.weight = append(b.letters, l), b.weight+l.Weight()
	if !b.reading {
		b.reading = true
		go w.readInbox()
	}
}

func (w *member) readInbox() {
	for b := &w.inbox; ; {
		b.mu.Lock()
		letters := b.letters
		b.letters, b.weight, b.reading = nil, 0, len(letters) > 0
		b.mu.Unlock()
		if len(letters) == 0 {
			return
		}
		for _, l := range letters {
			if follower := w.Ranks[l.Rank].Follower; l.isPosition {
				follower.Observe(l.Epoch, l.Sequence)
			} else {
				follower.Apply(l.Update)
			}
		}
	}
}

// rankSync paces one rank's snapshots.
type rankSync struct {
	behindSince time.Time
	pulling     bool
	notBefore   time.Time
	pause       time.Duration
	pulled      uint64
}

// pullIfBehind needs the model's lock. It waits one tick, since a late update may yet close the gap.
func (r *Router) pullIfBehind(now time.Time, w *member) {
	for number, rank := range w.Ranks {
		switch s := &w.syncs[number]; {
		case !rank.Follower.Behind():
			s.behindSince, s.pause = time.Time{}, 0
		case s.behindSince.IsZero():
			s.behindSince = now
		case !s.pulling && !now.Before(s.notBefore) && !w.isSilent(now):
			s.pulling = true
			id := w.Status.ID
			r.tasks.Go(func() {
				err := r.pull(w, number)
				if err != nil && w.background.Err() == nil {
					r.log.Warn("snapshot failed", zap.String("worker", id), zap.Int("rank", number), zap.Error(err))
				}
				w.model.mu.Lock()
				defer w.model.mu.Unlock()
				s.pause = min(2*s.pause+100*time.Millisecond, 5*time.Second)
				s.pulling, s.notBefore = false, r.now().Add(s.pause)
				s.pulled += uint64(oneIf(err == nil))
			})
		}
	}
}

func (r *Router) pull(w *member, rank int) error {
	select {
	case r.pulls <- struct{}{}:
		makeWay := sync.OnceFunc(func() { <-r.pulls })
		defer makeWay()
		defer time.AfterFunc(snapshotTurn, makeWay).Stop()
	case <-w.background.Done():
		return w.background.Err()
	}
	ctx, cancel := context.WithTimeout(w.background, snapshotTimeout)
	defer cancel()
	agent, before := w.speaker(rank)
	snapshot, err := r.config.Fleet.Snapshot(ctx, agent, rank)
	if err != nil {
		return err
	}
	if _, epoch := w.speaker(rank); epoch != before && epoch != snapshot.Epoch {
		return nil // a restart overtook it
	}
	return w.Ranks[rank].Follower.Restore(snapshot)
}

// speaker returns a rank's agent and epoch, as of the latest status.
func (w *member) speaker(rank int) (agent string, epoch uint64) {
	w.model.mu.RLock()
	defer w.model.mu.RUnlock()
	return w.Status.Agent, w.Status.Ranks[rank].Epoch
}
