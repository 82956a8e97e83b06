package agent

import (
	"cmp"
	"reflect"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/agent/feed"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// status builds the worker's status. The mutex is held.
func (s *session) status(now time.Time) worker.Status {
	status := worker.Status{
		Info: s.currentInfo(), Agent: s.instance, InRouter: s.config.InRouter,
		Adapters: s.adapters(), Events: s.eventCounts(), Asleep: s.asleep, TokensDone: s.tokensDone, Restarts: s.restarts,
		Poller: s.poller(), Draining: s.draining,
	}
	hidden, _ := s.hiddenScope(status.Info)
	for _, r := range s.ranks {
		state := r.feed.State()
		mode := state.Mode()
		if r.silence.silent || r.neverHeard(state) || hidden != "" || s.strayRanks || status.Poller == worker.StandbyPoller {
			mode = worker.Predicted
		}
		status.Ranks = append(status.Ranks, worker.Rank{
			Epoch: state.Epoch, Sequence: state.Sequence, Mode: mode, Requests: r.requests, Waiting: r.waiting,
		})
	}
	if status.Poller != worker.StandbyPoller {
		status.Problems = s.problems(now, status.Info)
	}
	return status
}

// currentInfo corrects what the engine said with what its events have shown.
func (s *session) currentInfo() worker.Info {
	info, blockSize := s.info, 0
	info.KeysMedia = true
	for _, r := range s.ranks {
		state := r.feed.State()
		blockSize = cmp.Or(blockSize, state.BlockSize)
		info.UpperBound = info.UpperBound || state.UpperBound
		if !r.learnsScopes() {
			info.HidesSalt = info.HidesSalt && !state.ShowsSalt
			info.HidesAdapter = info.HidesAdapter && !state.ShowsAdapter
		}
	}
	if blockSize != 0 {
		info.CacheBlocks, info.BlockSize = info.CacheBlocks*info.BlockSize/blockSize, blockSize
	}
	return info
}

// adapters lists the loader's, and then those that the engine came with.
func (s *session) adapters() []worker.Adapter {
	adapters := slices.Clone(s.loaded)
	for _, name := range s.listed {
		// Only the loader reports the registry's adapters, since it may be about to unload one that the engine still lists.
		if !lora.IsEngineName(name) && !slices.ContainsFunc(s.loaded, func(a worker.Adapter) bool { return a.EngineName == name }) {
			adapters = append(adapters, worker.Adapter{EngineName: name, State: worker.AdapterReady})
		}
	}
	return adapters
}

func (s *session) eventCounts() worker.EventCounts {
	total := s.earlier
	for _, r := range s.ranks {
		counts := r.feed.State().Counts
		total.Applied += counts.Applied
		total.Skipped += counts.Skipped
		total.Orphaned += counts.Orphaned
		total.Undecodable += counts.Undecodable
		total.Gaps += counts.Gaps
	}
	return total
}

// settled delays the first status briefly, so that a healthy worker does not start out as predicted.
func (s *session) settled(now time.Time) bool {
	if s.published.Ranks != nil || now.Sub(s.began) >= settleWait {
		return true
	}
	if s.poller() == worker.StandbyPoller {
		return s.checked
	}
	return s.checked && !slices.ContainsFunc(s.ranks, func(r *rank) bool {
		return r.source() != "" && (!r.attempted || r.feed.State().Doubt == feed.Unconfirmed &&
			(r.replays() || r.neverHeard(r.feed.State()) || r.lastCheck.connection == 0))
	})
}

func (s *session) publishIfChanged(now time.Time) {
	if !s.settled(now) {
		return
	}
	if status := s.status(now); differs(status, s.published) {
		s.publish(status)
	}
}

// differs ignores what can wait for the next heartbeat: load, sequences and counts.
func differs(a, b worker.Status) bool {
	return a.Asleep != b.Asleep || a.Poller != b.Poller ||
		!slices.EqualFunc(a.Ranks, b.Ranks, func(a, b worker.Rank) bool { return a.Epoch == b.Epoch && a.Mode == b.Mode }) ||
		!slices.Equal(a.Adapters, b.Adapters) || !slices.Equal(a.Problems, b.Problems) || !reflect.DeepEqual(a.Info, b.Info)
}
