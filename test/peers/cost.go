//go:build linux

package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/sim"
)

const (
	costWorkers, costBlockSize = 4, 16

	streamsCase           = "256 streams"
	streams, streamTokens = 256, 200
	// streamSpeedup gives each stream some tens of tokens a second, which the client's core can take.
	streamSpeedup = 0.5
)

// A chatCase sends batches of new conversations, and after each batch the next turn of them all.
// A batch fits in the workers' caches.
type chatCase struct {
	name                           string
	tokens, batch, batches, atOnce int
}

var chatCases = []chatCase{
	{"1,000 tokens", 1000, 400, 1, 1},
	{"8,000 tokens", 8000, 100, 2, 1},
	{"100,000 tokens", 100_000, 8, 3, 1},
	{"8,000 tokens, 16 at once", 8000, 100, 3, 16},
}

// twoCoresCase gives a router the client's core as well as its own, so that it pays for its locks and for waking its threads.
var twoCoresCase = chatCase{"8,000 tokens, 32 at once on two cores", 8000, 100, 3, 32}

type costRun struct {
	*corpus
	cpu, latency, memory figures
}

func (b *bench) cost(ctx context.Context) error {
	text, err := b.loadCorpus(ctx)
	if err != nil {
		return err
	}
	r := &costRun{corpus: text}
	all, err := b.alternate(ctx, []contender{
		{name: noRouter, start: func(*turn) error { return nil }},
		{name: ours, start: kvrouter()},
		{name: "Dynamo, fastokens", start: dynamoFrontend("fastokens")},
		{name: "Dynamo, basetenkenizer", start: dynamoFrontend("basetenkenizer")},
		{name: "SMG", start: smg()},
		{name: "vllm-router", start: vllmRouter("--policy", "cache_aware")},
		{name: "nginx", start: nginx},
	}, func(c contender, round int) error { return r.round(ctx, b, c, rand.New(rand.NewPCG(1, uint64(round)))) })
	if err == nil {
		r.print(all)
	}
	return err
}

// round gives each kind of load a fresh router, so that its peak memory is that load's alone.
func (r *costRun) round(ctx context.Context, b *bench, c contender, random *rand.Rand) error {
	instant := fleetShape{size: costWorkers, blockSize: costBlockSize, speedup: sim.Instant}
	if slices.ContainsFunc(chatCases, func(c chatCase) bool { return b.cases.MatchString(c.name) }) {
		if err := b.withRouter(ctx, c, instant, func(t *turn) error { return r.chats(t, "chats", chatCases, random) }); err != nil {
			return err
		}
	}
	if b.cases.MatchString(twoCoresCase.name) {
		err := b.withRouter(ctx, onTwoCores(c), instant, func(t *turn) error { return r.chats(t, "chats on two cores", []chatCase{twoCoresCase}, random) })
		if err != nil {
			return err
		}
	}
	if !b.cases.MatchString(streamsCase) {
		return nil
	}
	return b.withRouter(ctx, c, fleetShape{size: costWorkers, blockSize: costBlockSize, speedup: streamSpeedup}, func(t *turn) error { return r.streams(t, random) })
}

func onTwoCores(c contender) contender {
	return contender{name: c.name, start: func(t *turn) error {
		t.routerCores += ",0"
		return c.start(t)
	}}
}

func (r *costRun) print(all []contender) {
	routers := slices.DeleteFunc(slices.Clone(all), func(c contender) bool { return c.name == noRouter })
	// A shared machine has slow spells. They only ever add time, and they can cover half of one router's rounds.
	printTable("Router CPU in microseconds for each request, or for each token of the streams, as the rounds' lower quartile; in brackets, over kvrouter's.",
		r.cpu.cases, routers, r.cpu.besideAt(25, "%.1f"))
	printTable("The same, as the rounds' median.", r.cpu.cases, routers, r.cpu.beside("%.1f"))
	fmt.Printf("\nThe rounds of one figure differ by at most %.0f%%.\n", r.cpu.widestSpread())
	if len(routers) == len(all) {
		return // added latency needs the run with no router
	}
	printTable("Milliseconds at p50 / p99, over all rounds: the whole latency with no router, and what each router adds to it. For streams, to the first token.",
		r.latency.cases, all, func(name, router string) string {
			p50, p99 := r.latency.median(name, router), r.latency.percentile(name, router, 99)
			if router == noRouter {
				return fmt.Sprintf("%.2f / %.2f", p50, p99)
			}
			return fmt.Sprintf("%+.2f / %+.2f", p50-r.latency.median(name, noRouter), p99-r.latency.percentile(name, noRouter, 99))
		})
	printTable("Peak resident memory in MiB.", r.memory.cases, routers, r.memory.beside("%.0f"))
}

func (r *costRun) chats(t *turn, name string, cases []chatCase, random *rand.Rand) error {
	// The workers' caches are filled first, so that every new block evicts one, as in service.
	warmUp := make([][]message, t.scaled(costWorkers*cacheTokens/8000))
	for i := range warmUp {
		warmUp[i] = r.chat(random, 8000)
	}
	if _, err := t.sendChats(chatCase{tokens: 8000, atOnce: 16}, chatBodies(warmUp)); err != nil {
		return err
	}
	for _, c := range cases {
		if t.cases.MatchString(c.name) {
			if err := r.chatCase(t, c, random); err != nil {
				return fmt.Errorf("%s: %w", c.name, err)
			}
		}
	}
	return r.noteMemory(t, name)
}

func (r *costRun) chatCase(t *turn, c chatCase, random *rand.Rand) error {
	names := [2]string{c.name + ", first turn", c.name + ", follow-up"}
	var cpu [2]time.Duration
	batches := t.scaled(c.batches)
	chats := make([][]message, min(c.batch, t.scaled(c.batch*c.batches)))
	for range batches {
		for step, name := range names {
			for i := range chats {
				if step == 0 {
					chats[i] = r.chat(random, c.tokens)
				} else {
					chats[i] = r.followUp(random, chats[i])
				}
			}
			bodies := chatBodies(chats)
			spent, err := t.routerCPU(name, func() error {
				latencies, err := t.sendChats(c, bodies)
				if c.atOnce == 1 { // or it would be the time in line
					r.latency.add(name, t.name, latencies...)
				}
				return err
			})
			if cpu[step] += spent; err != nil {
				return err
			}
		}
	}
	for step, name := range names {
		r.cpu.add(name, t.name, microseconds(cpu[step])/float64(batches*len(chats)))
	}
	return nil
}

func chatBodies(chats [][]message) (bodies [][]byte) {
	for _, chat := range chats {
		bodies = append(bodies, marshal(object{"model": model, "messages": chat, "max_tokens": 1}))
	}
	return bodies
}

// chatURL gives a conversation the same worker each time when there is no router.
func (t *turn) chatURL(conversation int) string {
	if t.router == nil {
		return t.fleet.workers[conversation%costWorkers].URL() + "/v1/chat/completions"
	}
	return clientURL + "/v1/chat/completions"
}

// sendChats returns each request's latency in milliseconds.
func (t *turn) sendChats(c chatCase, bodies [][]byte) ([]float64, error) {
	latencies := make([]float64, len(bodies))
	return latencies, inParallel(len(bodies), c.atOnce, func(i int) error {
		start := time.Now()
		data, err := call(t.alive, http.MethodPost, t.chatURL(i), bodies[i])
		if latencies[i] = microseconds(time.Since(start)) / 1000; err != nil {
			return err
		}
		var answer struct {
			Usage struct {
				Prompt int `json:"prompt_tokens"`
			}
		}
		if json.Unmarshal(data, &answer) != nil || answer.Usage.Prompt < c.tokens*3/4 {
			return fmt.Errorf("the worker did not get the whole prompt: %.300q", data)
		}
		if c.atOnce == 1 { // below saturation, a request does not wait behind the last one's events
			time.Sleep(time.Duration(c.tokens) * 100 * time.Nanosecond)
		}
		return nil
	})
}

// streams opens its streams one after another, as users would, and all are open before the first ends.
func (r *costRun) streams(t *turn, random *rand.Rand) error {
	const gap = 4 * time.Millisecond
	tokens, bodies, latencies := t.scaled(streamTokens), make([][]byte, streams), make([]float64, streams)
	for i := range bodies {
		bodies[i] = marshal(object{"model": model, "messages": r.chat(random, 100), "max_tokens": tokens, "ignore_eos": true, "stream": true})
	}
	cpu, err := t.routerCPU(streamsCase, func() error {
		return inParallel(streams, streams, func(i int) error {
			time.Sleep(time.Duration(i) * gap)
			firstToken, err := t.readStream(t.chatURL(i), bodies[i], tokens)
			latencies[i] = microseconds(firstToken) / 1000
			return err
		})
	})
	if err != nil {
		return fmt.Errorf("%s: %w", streamsCase, err)
	}
	r.cpu.add(streamsCase, t.name, microseconds(cpu)/float64(streams*tokens))
	r.latency.add(streamsCase, t.name, latencies...)
	return r.noteMemory(t, streamsCase)
}

func (t *turn) readStream(url string, body []byte, tokens int) (firstToken time.Duration, err error) {
	start := time.Now()
	stream, err := open(t.alive, http.MethodPost, url, body)
	if err != nil {
		return 0, err
	}
	defer stream.Close()
	events, done := 0, false
	for lines := bufio.NewScanner(stream); lines.Scan(); {
		if data, isEvent := bytes.CutPrefix(lines.Bytes(), []byte("data: ")); isEvent {
			if events++; events == 1 {
				firstToken = time.Since(start)
			}
			done = string(data) == "[DONE]"
		}
	}
	if !done || events < tokens*3/4 { // a token that is part of a character may have no event
		return 0, fmt.Errorf("a stream of %d tokens ended after %d events", tokens, events)
	}
	return firstToken, nil
}

func (r *costRun) noteMemory(t *turn, name string) error {
	peak, err := t.routerPeakMiB()
	r.memory.add(name, t.name, peak)
	return err
}

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
