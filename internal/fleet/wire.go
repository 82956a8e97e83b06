package fleet

import (
	"errors"
	"math"
	"strings"
	"time"
	"unsafe"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/fleet/fleetpb"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/router/peers"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// validText mends an engine's words, since protobuf refuses a whole message for one bad string.
func validText(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }

func asKeys(numbers []uint64) []block.Key {
	return unsafe.Slice((*block.Key)(unsafe.SliceData(numbers)), len(numbers))
}

func asNumbers(keys []block.Key) []uint64 {
	return unsafe.Slice((*uint64)(unsafe.SliceData(keys)), len(keys))
}

const (
	shapeLength = 4
	// Hit points travel as tiers from this number on, which the first release passes over.
	hitPointTiers = 16
)

func encodeChanges(changes []index.Change) *fleetpb.Changes {
	encoded := &fleetpb.Changes{Shapes: make([]uint32, 0, shapeLength*len(changes))}
	for _, c := range changes {
		kind := 2 * uint32(c.Tier)
		if c.Remove {
			kind++
		}
		if c.HitPoints {
			kind += 2 * hitPointTiers
		}
		encoded.Shapes = append(encoded.Shapes, kind, uint32(c.Depth), uint32(c.Keep), uint32(len(c.Keys)))
		encoded.Keys = append(encoded.Keys, asNumbers(c.Keys)...)
	}
	return encoded
}

var errMalformedChanges = errors.New("a list of changes does not match its keys")

// appendChanges leaves out the tiers that only a later release knows.
func appendChanges(changes []index.Change, encoded *fleetpb.Changes) ([]index.Change, error) {
	shapes, keys := encoded.GetShapes(), asKeys(encoded.GetKeys())
	for ; len(shapes) >= shapeLength && uint64(shapes[3]) <= uint64(len(keys)); shapes = shapes[shapeLength:] {
		count := shapes[3]
		tier := shapes[0] / 2
		hitPoints := tier >= hitPointTiers
		if hitPoints {
			tier -= hitPointTiers
		}
		if tier < index.Tiers {
			changes = append(changes, index.Change{
				HitPoints: hitPoints,
				Remove:    shapes[0]%2 == 1, Tier: index.Tier(tier), Depth: int(shapes[1]), Keep: int(shapes[2]), Keys: keys[:count:count],
			})
		}
		keys = keys[count:]
	}
	if len(shapes)+len(keys) > 0 {
		return nil, errMalformedChanges
	}
	return changes, nil
}

func encodeAdapter(a worker.Adapter) *fleetpb.Adapter {
	return &fleetpb.Adapter{EngineName: a.EngineName, Digest: a.Digest, Path: validText(a.Path), State: string(a.State), Error: validText(a.Error)}
}

func decodeAdapter(a *fleetpb.Adapter) worker.Adapter {
	return worker.Adapter{
		EngineName: a.GetEngineName(), Digest: a.GetDigest(), Path: a.GetPath(), State: worker.AdapterState(a.GetState()), Error: a.GetError(),
	}
}

// statusReport hides a worker that must not get whole requests from the routers that know no others.
func statusReport(s *worker.Status) *fleetpb.Report {
	if s.Role == worker.Prefill || !s.ServesAlone() {
		return &fleetpb.Report{Kind: &fleetpb.Report_LegStatus{LegStatus: encodeStatus(s)}}
	}
	return &fleetpb.Report{Kind: &fleetpb.Report_Status{Status: encodeStatus(s)}}
}

func encodeStatus(s *worker.Status) *fleetpb.Status {
	encoded := &fleetpb.Status{
		Id: s.ID, Url: s.URL, Engine: s.Engine, Model: s.Model, Aliases: s.Aliases, Tokenizer: validText(s.Tokenizer),
		MaxContext: uint32(s.MaxContext), BlockSize: uint32(s.BlockSize), CacheBlocks: uint32(s.CacheBlocks),
		AdapterSlots: uint32(s.AdapterSlots), LoadsAdapters: s.LoadsAdapters, HidesSalt: s.HidesSalt, HidesAdapter: s.HidesAdapter,
		Agent: s.Agent, InRouter: s.InRouter, Asleep: s.Asleep, TokensDone: s.TokensDone, UpperBound: s.UpperBound,
		KeysMedia: s.KeysMedia, Restarts: s.Restarts, Poller: string(s.Poller), Draining: s.Draining, NamedByOperator: s.NamedByOperator,
		Role: string(s.Role), Transfer: string(s.Transfer), BootstrapPort: uint32(s.BootstrapPort), PeerAddress: validText(s.PeerAddress),
		Events: &fleetpb.EventCounts{
			Applied: s.Events.Applied, Skipped: s.Events.Skipped, Orphaned: s.Events.Orphaned,
			Undecodable: s.Events.Undecodable, Gaps: s.Events.Gaps,
		},
	}
	for _, r := range s.Ranks {
		encoded.Ranks = append(encoded.Ranks, &fleetpb.Rank{
			Epoch: r.Epoch, Sequence: r.Sequence, Mode: string(r.Mode), Requests: uint32(r.Requests), Waiting: uint32(r.Waiting),
		})
	}
	for _, a := range s.Adapters {
		encoded.Adapters = append(encoded.Adapters, encodeAdapter(a))
	}
	for _, p := range s.Problems {
		encoded.Problems = append(encoded.Problems, &fleetpb.Problem{Kind: string(p.Kind), Cause: validText(p.Cause), Fix: validText(p.Fix)})
	}
	return encoded
}

func decodeStatus(s *fleetpb.Status) worker.Status {
	events := s.GetEvents()
	status := worker.Status{
		Info: worker.Info{
			ID: s.Id, URL: s.Url, Engine: s.Engine, Model: s.Model, Aliases: s.Aliases, Tokenizer: s.Tokenizer,
			MaxContext: int(s.MaxContext), BlockSize: int(s.BlockSize), CacheBlocks: int(s.CacheBlocks),
			AdapterSlots: int(s.AdapterSlots), LoadsAdapters: s.LoadsAdapters, HidesSalt: s.HidesSalt, HidesAdapter: s.HidesAdapter,
			UpperBound: s.UpperBound, KeysMedia: s.KeysMedia, NamedByOperator: s.NamedByOperator,
			Role: worker.Role(s.Role), Transfer: worker.Transfer(s.Transfer), BootstrapPort: int(s.BootstrapPort), PeerAddress: s.PeerAddress,
		},
		Restarts: s.Restarts, Poller: worker.Poller(s.Poller), Draining: s.Draining,
		Agent: s.Agent, InRouter: s.InRouter, Asleep: s.Asleep, TokensDone: s.TokensDone,
		Events: worker.EventCounts{
			Applied: events.GetApplied(), Skipped: events.GetSkipped(), Orphaned: events.GetOrphaned(),
			Undecodable: events.GetUndecodable(), Gaps: events.GetGaps(),
		},
	}
	for _, r := range s.Ranks {
		mode := worker.Mode(r.Mode)
		if mode != worker.Exact && mode != worker.Partial {
			mode = worker.Predicted // the safe reading of a later release's mode
		}
		status.Ranks = append(status.Ranks, worker.Rank{
			Epoch: r.Epoch, Sequence: r.Sequence, Mode: mode, Requests: int(r.Requests), Waiting: int(r.Waiting),
		})
	}
	for _, a := range s.Adapters {
		status.Adapters = append(status.Adapters, decodeAdapter(a))
	}
	for _, p := range s.Problems {
		status.Problems = append(status.Problems, worker.Problem{Kind: worker.ProblemKind(p.Kind), Cause: p.Cause, Fix: p.Fix})
	}
	return status
}

func encodeState(state peers.State) *fleetpb.ReplicaState {
	encoded := &fleetpb.ReplicaState{Version: state.Version, Turns: encodeTurns(state.Turns)}
	for source, load := range state.Loads {
		encoded.Loads = append(encoded.Loads, &fleetpb.RankLoad{
			Worker: source.Worker, Rank: uint32(source.Rank), Requests: uint64(load.Requests), Sequences: uint64(load.Sequences),
			Context: uint64(load.Context), Prefill: load.Prefill, PrefillTokens: uint64(load.PrefillTokens),
		})
	}
	for id, drain := range state.Drains {
		encoded.Drains = append(encoded.Drains, &fleetpb.Drain{Worker: id, Draining: drain.Draining, Move: drain.Move, UnixNanos: drain.At.UnixNano()})
	}
	return encoded
}

func decodeState(replica string, encoded *fleetpb.ReplicaState) peers.State {
	state := peers.State{
		Replica: replica, Version: encoded.Version, Turns: decodeTurns(encoded.Turns),
		Loads: make(map[index.RankID]scheduler.Load, len(encoded.Loads)), Drains: make(map[string]peers.Drain, len(encoded.Drains)),
	}
	count := func(n uint64) int { return int(min(n, math.MaxInt32)) }
	for _, l := range encoded.Loads {
		if l.Prefill >= 0 { // and so not NaN, which would win or lose every comparison
			state.Loads[index.RankID{Worker: l.Worker, Rank: int(l.Rank)}] = scheduler.Load{
				Requests: count(l.Requests), Sequences: count(l.Sequences), Context: count(l.Context),
				Prefill: l.Prefill, PrefillTokens: count(l.PrefillTokens),
			}
		}
	}
	for _, d := range encoded.Drains {
		state.Drains[d.Worker] = peers.Drain{Draining: d.Draining, Move: d.Move, At: time.Unix(0, d.UnixNanos)}
	}
	return state
}
