package router

import (
	"context"
	"sync"
	"time"

	"go.uber.org/zap"
)

const (
	concurrentSnapshots = 4
	snapshotTimeout     = 30 * time.Second
	// A snapshot that takes longer than this makes way for the next, so that hung agents hold up no other.
	snapshotTurn = 2 * time.Second
)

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
