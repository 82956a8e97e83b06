package agent

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/agent/feed"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// describeBeats is how often, in heartbeats, an engine is described again without a reason.
const describeBeats = 30

// watch checks the engine on every heartbeat, and asks it to describe itself
// again whenever it may have been replaced: its ports may have changed, or all of it.
func (s *session) watch(ctx context.Context) (description, bool) {
	beats := time.NewTicker(s.config.Heartbeat)
	defer beats.Stop()
	due := time.Now().Add(describeBeats * s.config.Heartbeat)
	for failing := false; ; {
		suspect, err := s.check(ctx)
		if err == nil && (suspect || failing || time.Now().After(due)) {
			var found description
			found, err = s.describe(ctx)
			if err == nil && !s.adopt(found) {
				return found, true
			}
			due = time.Now().Add(describeBeats * s.config.Heartbeat)
		}
		if err != nil && !failing && ctx.Err() == nil {
			s.log.Warn("the engine does not answer", zap.Error(err))
		}
		failing = err != nil
		select {
		case <-ctx.Done():
			return description{}, false
		case <-beats.C:
		case <-s.recheck:
		}
	}
}

// adopt takes in a new description, unless the mirrors or their sockets would not fit it.
func (s *session) adopt(found description) bool {
	info, old := s.describeWorker(found), &s.facts
	if info.Engine != s.info.Engine || info.Model != s.info.Model || found.facts.BlockSize != old.BlockSize ||
		found.facts.NoReuse != old.NoReuse || !slices.Equal(s.streams(found.facts), s.streams(*old)) {
		return false
	}
	s.locked(func(now time.Time) {
		s.facts, s.info = found.facts, info
		s.sizeFeeds()
		s.publishIfChanged(now)
	})
	return true
}

func (s *session) observe(ctx context.Context) (engine.Vitals, error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	return s.dialect.Observe(ctx, s.client)
}

// check reads the engine's vitals, and reports whether it may have been replaced.
func (s *session) check(ctx context.Context) (suspect bool, err error) {
	before := make([]streamID, len(s.ranks))
	s.locked(func(time.Time) {
		for i, r := range s.ranks {
			before[i] = r.streamID()
		}
	})
	asked := time.Now()
	vitals, err := s.observe(ctx)
	if err != nil {
		s.locked(func(time.Time) {
			s.down, s.asleep, s.tokensDone = true, false, 0
			for _, r := range s.ranks {
				r.requests, r.waiting = 0, 0
			}
		})
		return false, err
	}
	var info worker.Info
	var restarted bool
	s.locked(func(now time.Time) {
		replaced := s.started != 0 && vitals.Started != 0 && vitals.Started != s.started
		s.started, s.listed, s.checked, s.down = vitals.Started, vitals.Adapters, true, false
		s.asleep, s.tokensDone, s.answered = vitals.Asleep, vitals.TokensDone, now
		for i, r := range s.ranks {
			var own engine.RankVitals
			if i < len(vitals.Ranks) {
				own = vitals.Ranks[i]
			}
			r.observed(asked, now, before[i], own, replaced)
			suspect = suspect || r.interrupted() || r.source() == "" && s.facts.NoEvents != ""
		}
		suspect = suspect || s.restarted || len(vitals.Ranks) > len(s.ranks) || !slices.Equal(vitals.Models, s.facts.Models)
		suspect = suspect || vitals.PeerPort != s.facts.PeerPort
		restarted, s.restarted = s.restarted, false
		s.publishIfChanged(now)
		info = s.currentInfo()
	})
	if host, ok := s.dialect.(engine.AdapterHost); ok && s.config.Adapters != nil {
		s.config.Adapters.Sync(host, s.client, info, vitals.Adapters, restarted)
	}
	return suspect, nil
}

// observed takes in the result of a check that began at asked, when the stream was before.
func (r *rank) observed(asked, now time.Time, before streamID, vitals engine.RankVitals, replaced bool) {
	s := r.session
	if replaced || r.source() == "" && r.silence.countersFell(vitals) {
		s.restarted, s.servedSalt, s.servedAdapter, r.silence = true, time.Time{}, time.Time{}, silence{}
		// If the stream has changed since the last check, the feed has already seen the restart.
		// Otherwise tell it, and reconnect: the socket may lead to a machine that is gone.
		if r.hangUp == nil || r.streamID() == r.lastCheck {
			r.feed.Restarted(now)
			if r.hangUp != nil {
				r.hangUp()
			}
		}
	}
	r.lastCheck, r.requests, r.waiting = before, vitals.Requests, vitals.Waiting
	if vitals.HasCounters && vitals.PromptTokens == 0 && vitals.Requests == 0 && before.connection != 0 && before == r.streamID() {
		r.feed.Cold()
	}
	if state := r.feed.State(); state.Doubt == feed.None && state.Next == 0 {
		r.silence.countFromStart()
	}
	r.silence.observe(asked, now, vitals, s.currentInfo().BlockSize, s.config.Heartbeat)
	r.changed(now)
}
