package agent

import (
	"cmp"
	"context"
	"net"
	"net/url"
	"slices"
	"strconv"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/engine/dialects"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	defaultBlockSize = 16
	// askTimeout bounds one request to the engine.
	askTimeout = 10 * time.Second
	// remindEvery is how often a wait for the engine is logged again.
	remindEvery = time.Minute
)

// description is an engine as it was found.
type description struct {
	dialect engine.Dialect
	facts   engine.Facts
}

func (a *Agent) awaitEngine(ctx context.Context) (description, bool) {
	var logged time.Time
	var found description
	var err error
	for {
		found, err = a.describeWhileAbsent(ctx, err)
		if err == nil {
			return found, true
		}
		if ctx.Err() == nil && time.Since(logged) >= remindEvery {
			a.log.Warn("waiting for the engine", zap.String("url", a.client.URL), zap.Error(err))
			logged = time.Now()
		}
		if !sleep(ctx, a.config.Heartbeat/4) {
			return description{}, false
		}
	}
}

func (a *Agent) describe(ctx context.Context) (found description, err error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	if name := a.config.Spec.Engine; name != "" {
		found.dialect = dialects.Named(name)
	} else if found.dialect, err = dialects.Detect(ctx, a.client); err != nil {
		return found, err
	}
	found.facts, err = found.dialect.Describe(ctx, a.client)
	return found, err
}

func (a *Agent) describeWorker(found description) worker.Info {
	facts := &found.facts
	_, hosts := found.dialect.(engine.AdapterHost)
	info := worker.Info{
		ID: a.id, URL: a.config.Advertise, Engine: found.dialect.Name(), Model: cmp.Or(a.config.Model, facts.Models[0]),
		Tokenizer: facts.Tokenizer, MaxContext: facts.MaxContext,
		BlockSize: cmp.Or(facts.BlockSize, a.config.Spec.BlockSize, defaultBlockSize), CacheBlocks: facts.CacheBlocks,
		AdapterSlots: facts.AdapterSlots, LoadsAdapters: hosts && a.config.Adapters != nil && !facts.FixedAdapters,
		HidesSalt: facts.HidesSalt, HidesAdapter: facts.HidesAdapter,
		Role: cmp.Or(facts.Role, a.config.Spec.Role), Transfer: facts.Transfer, BootstrapPort: facts.BootstrapPort,
		PeerAddress: a.peerAddress(found),
	}
	info.NamedByOperator = !slices.Contains(facts.Models, info.Model)
	names := facts.Models
	if facts.Unrelated {
		names = names[:1]
		if slices.Contains(facts.Models, info.Model) {
			names = nil
		}
	}
	for _, name := range names {
		if name != info.Model {
			info.Aliases = append(info.Aliases, name)
		}
	}
	return info
}

// peerAddress is empty for a worker that takes no part in pulls. What the user wrote wins over what the engine says.
func (a *Agent) peerAddress(found description) string {
	_, pulls := found.dialect.(engine.Puller)
	advertised, err := url.Parse(a.config.Advertise)
	switch given := a.config.Spec.Peer; {
	case !pulls || given == worker.NoPeer:
		return ""
	case given != "" || found.facts.PeerPort == 0 || err != nil:
		return given
	}
	return net.JoinHostPort(advertised.Hostname(), strconv.Itoa(found.facts.PeerPort))
}

// streams has an entry for each rank. What the user wrote wins over what the engine says.
func (a *Agent) streams(facts engine.Facts) []engine.Stream {
	streams := make([]engine.Stream, min(max(1, facts.Ranks), engine.MaxRanks))
	if facts.NoReuse {
		return streams
	}
	copy(streams, facts.Streams)
	given := engine.Stream{Events: a.config.Spec.Events, Replay: a.config.Spec.Replay}.From(a.client.URL)
	for number := range streams {
		stream := given.ForRank(number)
		streams[number] = engine.Stream{
			Events: cmp.Or(stream.Events, streams[number].Events), Replay: cmp.Or(stream.Replay, streams[number].Replay),
		}
	}
	return streams
}
