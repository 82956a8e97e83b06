package agent

import (
	"context"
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
)

// session follows an engine for as long as its model, ranks and event sockets stay the same.
// The agent's mutex guards the fields that change.
type session struct {
	*Agent
	description
	info  worker.Info
	ranks []*rank
	began time.Time

	recheck chan struct{} // asks for a check of the engine now

	checked    bool
	down       bool // the last check failed
	asleep     bool
	tokensDone uint64
	started    float64 // the engine's process, as last seen
	listed     []string
	restarted  bool   // the loader has yet to hear of a restart
	restarts   uint64 // see worker.Status
	strayRanks bool   // events come from ranks that requests cannot be sent to
	// When a router first sent a request with a salt or an adapter that the engine's events hide.
	servedSalt, servedAdapter time.Time
}

func newSession(a *Agent, found description, restarted bool) *session {
	s := &session{Agent: a, description: found, began: time.Now(), recheck: make(chan struct{}, 1), restarted: restarted}
	s.info = a.describeWorker(found)
	for number, stream := range a.streams(found.facts) {
		s.ranks = append(s.ranks, newRank(s, number, stream))
	}
	s.sizeFeeds()
	s.restoreCheckpoints()
	a.log.Info("following the engine", zap.String("engine", s.info.Engine), zap.String("model", s.info.Model),
		zap.Int("ranks", len(s.ranks)), zap.String("events", s.ranks[0].source()))
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.session != nil {
		a.earlier, s.restarts = a.session.eventCounts(), a.session.restarts+1
	}
	a.session = s
	return s
}

// sizeFeeds follows every description: an engine may tell its cache's size late, or restart with another.
func (s *session) sizeFeeds() {
	for _, r := range s.ranks {
		r.feed.SetCacheTokens(s.info.CacheBlocks * s.info.BlockSize)
	}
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
			ticks.Reset(s.tick())
		case <-beats.C:
			s.beat()
		case <-s.notified:
			s.beat()
		}
	}
}

// tick returns the pause before the next. It is longer while nothing waits, since a router may run thousands of agents.
func (s *session) tick() time.Duration {
	var waits bool
	s.locked(func(now time.Time) {
		for _, r := range s.ranks {
			r.feed.Tick(now)
			r.changed(now)
			waits = waits || r.feed.Waits()
		}
		waits = waits || s.published.Ranks == nil
	})
	if waits {
		return min(tickEvery, s.config.Heartbeat)
	}
	return s.config.Heartbeat / 4
}

func (s *session) beat() {
	var loaded []worker.Adapter
	if s.config.Adapters != nil {
		loaded = s.config.Adapters.Adapters()
	}
	s.locked(func(now time.Time) {
		s.loaded = loaded
		if s.settled(now) {
			s.publish(s.status(now))
		}
	})
}

func (a *Agent) locked(do func(now time.Time)) {
	a.mu.Lock()
	defer a.unlock()
	do(time.Now())
}
