package e2e

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

// BenchmarkJoinAndDrain keeps 3 simulated workers busy with 48 conversations, in real time. A fourth joins, and later the first is
// drained with its streams moved. A conversation starts at 16,000 tokens, adds 256 each turn, gets 64 back and pauses for about a second.
func BenchmarkJoinAndDrain(b *testing.B) {
	for _, peerTier := range []bool{true, false} {
		b.Run(fmt.Sprint("peer-tier=", peerTier), func(b *testing.B) {
			for b.Loop() {
				joinAndDrain(b, sim.Config{Speedup: 1, HostTokens: 860_000, PeerTier: peerTier})
			}
		})
	}
}

type conversationTurn struct {
	rig.Reply
	sent, ended time.Time
}

func joinAndDrain(b *testing.B, config sim.Config) {
	const settle, window = 20 * time.Second, 10 * time.Second
	workers := rig.Workers(b, 4, config)
	r := rig.Serve(b, workers[:3])
	ctx, stop := context.WithCancel(b.Context())
	defer stop()
	conversations := make([][]conversationTurn, 48)
	var clients sync.WaitGroup
	for i := range conversations {
		clients.Go(func() { conversations[i] = takeTurns(ctx, b, r, i) })
	}
	time.Sleep(settle)
	spec, _ := worker.ParseSpec(workers[3].Spec())
	joined := time.Now()
	if _, err := r.Agents.Add(spec); err != nil {
		b.Error(err)
	}
	time.Sleep(window)
	drained := time.Now()
	r.Call(http.MethodPost, "/v1/router/workers/a/drain?move=true", nil, nil)
	time.Sleep(window)
	stop()
	clients.Wait()

	b.ReportMetric(0, "ns/op")
	reportJoin(b, slices.Concat(conversations...), joined, drained)
	var moved, prompt, cached float64
	for _, turns := range conversations {
		if turn, found := firstTurnAwayFrom(r, "a", turns, drained); found {
			moved, prompt, cached = moved+1, prompt+float64(turn.Usage.Prompt), cached+float64(turn.Usage.Cached)
		}
	}
	b.ReportMetric(moved, "moved")
	b.ReportMetric(100*cached/prompt, "moved-reused-%")
}

func takeTurns(ctx context.Context, b *testing.B, r *rig.Router, seed int) (turns []conversationTurn) {
	random, prompt := rand.New(rand.NewPCG(uint64(seed), 0)), rig.Tokens(seed, 16_000)
	time.Sleep(time.Duration(seed) * 200 * time.Millisecond)
	for ctx.Err() == nil {
		prompt = append(prompt, rig.Tokens(random.Int(), 256)...)
		body, sent := longStream(rig.Body{"model": sim.DefaultModel, "prompt": prompt}).With("max_tokens", 64), time.Now()
		reply, err := r.Try(b.Context(), http.MethodPost, r.URL+string(openai.Completions), body)
		if err != nil || reply.Usage.Output != 64 {
			b.Errorf("got %v, %v", reply, err)
			break
		}
		turns = append(turns, conversationTurn{reply, sent, time.Now()})
		time.Sleep(time.Duration(2 * random.Float64() * float64(time.Second)))
	}
	return turns
}

// reportJoin counts the requests that were sent in the first seconds of worker d, whose share is a quarter.
func reportJoin(b *testing.B, turns []conversationTurn, from, to time.Time) {
	var all, own, prompt, cached float64
	for _, turn := range turns {
		if turn.sent.Before(from) || turn.sent.After(to) {
			continue
		}
		all++
		if turn.Worker() == "d" {
			own, prompt, cached = own+1, prompt+float64(turn.Usage.Prompt), cached+float64(turn.Usage.Cached)
		}
	}
	b.ReportMetric(all/to.Sub(from).Seconds(), "requests/s")
	b.ReportMetric(100*own/(all/4), "joiner-share-%")
	b.ReportMetric((prompt-cached)/1000, "joiner-computed-ktokens")
}

// firstTurnAwayFrom finds the turn with which a drain took a conversation off a worker: a moved stream, or else its next request.
func firstTurnAwayFrom(r *rig.Router, id string, turns []conversationTurn, drained time.Time) (conversationTurn, bool) {
	wasThere := false
	for _, turn := range turns {
		endedOn := turn.Worker()
		if endedOn == id && turn.ended.After(drained) {
			wasThere, endedOn = true, explanationOf(r, turn.Reply).WorkerId
		}
		if wasThere && endedOn != id && turn.ended.After(drained) {
			return turn, true
		}
		wasThere = endedOn == id
	}
	return conversationTurn{}, false
}
