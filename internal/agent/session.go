package agent

import (
	"context"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	tickEvery = 50 * time.Millisecond
	// settleWait is how long the first status waits for the feeds to find their mode.
	settleWait = time.Second
	// describeBeats is how often, in heartbeats, an engine is described again without a reason.
	describeBeats = 30
)

// session follows an engine for as long as its model, ranks and event sockets stay the same.
// The agent's mutex guards the fields that change.
type session struct {
	*Agent
	description
	info  worker.Info
	ranks []*rank
	began time.Time

	recheck chan struct{} // asks for a look at the engine now

	looked     bool
	down       bool    // the last look failed
	started    float64 // the engine's process, as last seen
	listed     []string
	restarted  bool // the loader has yet to hear of a restart
	strayRanks bool // events come from ranks that requests cannot be sent to
	// A router has sent this worker a scope with this part, and the dialect cannot recover it.
	servedSalt, servedAdapter time.Time
}

func newSession(a *Agent, found description, restarted bool) *session {
	s := &session{Agent: a, description: found, began: time.Now(), recheck: make(chan struct{}, 1), restarted: restarted}
	s.info = a.describeWorker(found)
	for number, stream := range a.streams(found.facts) {
		s.ranks = append(s.ranks, newRank(s, number, stream))
	}
	s.restoreCheckpoints()
	a.log.Info("following the engine", zap.String("engine", s.info.Engine), zap.String("model", s.info.Model),
		zap.Int("ranks", len(s.ranks)), zap.String("events", s.ranks[0].source()))
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.session != nil {
		a.earlier = a.session.eventCounts()
	}
	a.session = s
	return s
}

func (s *session) polled() bool {
	return s.facts.Polled && !s.facts.NoReuse && s.ranks[0].stream.Events == ""
}

// run returns the engine's new description when it changes, or false when ctx ends.
func (s *session) run(ctx context.Context) (description, bool) {
	ctx, cancel := context.WithCancel(ctx)
	var tasks sync.WaitGroup
	defer tasks.Wait()
	defer cancel()
	if poller, ok := s.dialect.(engine.Poller); ok && s.polled() {
		tasks.Go(func() { s.poll(ctx, poller) })
	}
	for _, r := range s.ranks {
		if r.stream.Events != "" {
			tasks.Go(func() { r.subscribe(ctx) })
		}
		if r.replays() {
			tasks.Go(func() { r.serveReplays(ctx) })
		}
	}
	tasks.Go(func() { s.keepTime(ctx) })
	tasks.Go(func() { s.keepCheckpoints(ctx) })
	return s.watch(ctx)
}

// keepTime drives the feeds' timers and the heartbeat. It never waits for the engine.
func (s *session) keepTime(ctx context.Context) {
	ticks, beats := time.NewTicker(min(tickEvery, s.config.Heartbeat)), time.NewTicker(s.config.Heartbeat)
	defer ticks.Stop()
	defer beats.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticks.C:
			s.locked(func(now time.Time) {
				for _, r := range s.ranks {
					r.feed.Tick(now)
					r.changed(now)
				}
			})
		case <-beats.C:
			s.beat()
		case <-s.notified:
			s.beat()
		}
	}
}

func (s *session) beat() {
	var loaded []worker.Adapter
	if s.config.Adapters != nil {
		loaded = s.config.Adapters.Adapters()
	}
	s.locked(func(now time.Time) {
		if s.loaded = loaded; s.settled(now) {
			s.publish(s.status(now))
		}
	})
}

func (a *Agent) locked(do func(now time.Time)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	do(time.Now())
}

// watch looks at the engine on every heartbeat, and asks it to describe itself
// again whenever it may have been replaced: its ports may have changed, or all of it.
func (s *session) watch(ctx context.Context) (description, bool) {
	beats := time.NewTicker(s.config.Heartbeat)
	defer beats.Stop()
	due := time.Now().Add(describeBeats * s.config.Heartbeat)
	for failing := false; ; {
		suspect, err := s.look(ctx)
		if err == nil && (suspect || failing || time.Now().After(due)) {
			var found description
			if found, err = s.describe(ctx); err == nil && !s.adopt(found) {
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
		s.publishIfChanged(now)
	})
	return true
}

func (s *session) observe(ctx context.Context) (engine.Vitals, error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	return s.dialect.Observe(ctx, s.client)
}

// look takes in the engine's vitals, and reports whether it may have been replaced.
func (s *session) look(ctx context.Context) (suspect bool, err error) {
	before := make([]moment, len(s.ranks))
	s.locked(func(time.Time) {
		for i, r := range s.ranks {
			before[i] = r.moment()
		}
	})
	vitals, err := s.observe(ctx)
	if err != nil {
		s.locked(func(time.Time) {
			s.down = true
			for _, r := range s.ranks {
				r.requests = 0
			}
		})
		return false, err
	}
	var info worker.Info
	var restarted bool
	s.locked(func(now time.Time) {
		replaced := s.started != 0 && vitals.Started != 0 && vitals.Started != s.started
		s.started, s.listed, s.looked, s.down = vitals.Started, vitals.Adapters, true, false
		for i, r := range s.ranks {
			var own engine.RankVitals
			if i < len(vitals.Ranks) {
				own = vitals.Ranks[i]
			}
			r.observed(now, before[i], own, replaced)
			suspect = suspect || r.interrupted() || r.source() == "" && s.facts.NoEvents != ""
		}
		suspect = suspect || s.restarted || len(vitals.Ranks) > len(s.ranks) || !slices.Equal(vitals.Models, s.facts.Models)
		restarted, s.restarted = s.restarted, false
		s.publishIfChanged(now)
		info = s.currentInfo()
	})
	if host, ok := s.dialect.(engine.AdapterHost); ok && s.config.Adapters != nil {
		s.config.Adapters.Sync(host, s.client, info, vitals.Adapters, restarted)
	}
	return suspect, nil
}

func (s *session) hint(now time.Time, hint worker.ScopeHint) {
	if s.ranks[0].learnsScopes() {
		for _, r := range s.ranks {
			if r.decoder.(engine.ScopeLearner).Learn(hint) {
				r.feed.Tick(now)
				r.changed(now)
			}
		}
		return
	}
	if s.noteServed(now, s.facts.HidesSalt && len(hint.SaltIDs) > 0, s.facts.HidesAdapter && hint.AdapterID != 0) {
		s.publishIfChanged(now)
	}
}

// noteServed reports whether either part is news.
func (s *session) noteServed(now time.Time, salt, adapter bool) (news bool) {
	if salt && s.servedSalt.IsZero() {
		s.servedSalt, news = now, true
	}
	if adapter && s.servedAdapter.IsZero() {
		s.servedAdapter, news = now, true
	}
	return news
}
