package replay

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim/core"
)

const (
	maxOpen       = 4096
	maxReplyBytes = 4 << 20 // of one event, or of a whole answer that is not a stream
	modelsTimeout = 10 * time.Second
)

// Live sends a trace to an OpenAI-compatible endpoint.
type Live struct {
	URL     string // without /v1
	Model   string // empty for the first that the endpoint lists
	APIKey  string
	Text    bool          // send chats of words, instead of completions of token ids
	Seed    uint64        // runs with different seeds share no prefix
	Timeout time.Duration // of each request
	Clients int           // as in Setup
	Timing  core.Timing   // the engine whose prefill the goal allows for; zero means core.H100
	// Progress is told of each request that ends, from several goroutines at once.
	Progress func(status string)

	client *http.Client
}

// Run sends the trace at rate requests a second; 0 keeps its own pace. A closed loop has no use for a rate.
func (l *Live) Run(ctx context.Context, trace *Trace, goal Goal, rate float64) (Result, error) {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConns, transport.MaxIdleConnsPerHost = maxOpen, maxOpen
	defer transport.CloseIdleConnections()
	l.client = &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	if err := l.findModel(ctx); err != nil {
		return Result{}, err
	}
	run := &liveRun{Live: l, trace: trace, start: time.Now(), outcomes: make([]outcome, len(trace.Requests))}
	if l.Clients > 0 {
		rate = run.closedLoop(ctx, goal.warmUp(trace))
	} else {
		rate = run.openLoop(ctx, rate)
	}
	if ctx.Err() != nil {
		return Result{}, ctx.Err()
	}
	result := summarize(goal, cmp.Or(l.Timing, core.H100), run.outcomes, goal.warmUp(trace))
	if result.Failed == result.Requests {
		return Result{}, errors.New("every request failed: " + result.FirstFailure)
	}
	result.Rate, result.Clients = rate, l.Clients
	return result, nil
}

type liveRun struct {
	*Live
	trace               *Trace
	start               time.Time
	outcomes            []outcome // in order of arrival
	sent, ended, failed atomic.Int64
}

// openLoop sends each request at its time, whether or not earlier ones have been answered. It returns the rate.
func (r *liveRun) openLoop(ctx context.Context, rate float64) float64 {
	var group sync.WaitGroup
	open := make(chan struct{}, maxOpen)
	rate, stretch := r.trace.pace(rate)
	for i := 0; i < len(r.outcomes) && ctx.Err() == nil; i++ {
		request := &r.trace.Requests[i]
		body, due := r.body(request, r.trace.BlockTokens), time.Duration(float64(request.At)*stretch)
		o := r.await(ctx, turn{Request: request}, due)
		open <- struct{}{}
		group.Go(func() {
			r.ask(ctx, body, o)
			<-open
		})
	}
	group.Wait()
	return rate
}

// closedLoop has each client take one run after another. It returns the throughput.
func (r *liveRun) closedLoop(ctx context.Context, warmUp int) float64 {
	var (
		group sync.WaitGroup
		taken atomic.Int64
	)
	runs, idleAt := r.trace.runs(), make([]time.Duration, min(r.Clients, maxOpen))
	for client := range min(len(idleAt), len(runs)) { // the others are idle from the start
		group.Go(func() {
			for run := taken.Add(1); run <= int64(len(runs)) && ctx.Err() == nil; run = taken.Add(1) {
				for _, next := range runs[run-1] {
					due := time.Since(r.start) + next.pause
					body := r.body(next.Request, r.trace.BlockTokens)
					r.ask(ctx, body, r.await(ctx, next, max(due, time.Since(r.start))))
				}
			}
			idleAt[client] = time.Since(r.start)
		})
	}
	group.Wait()
	return throughput(r.outcomes, warmUp, slices.Min(idleAt))
}

// await waits until a request is due. Latency counts from then, so that a sender that falls behind hides nothing.
func (r *liveRun) await(ctx context.Context, t turn, due time.Duration) *outcome {
	select {
	case <-time.After(due - time.Since(r.start)):
	case <-ctx.Done():
	}
	o := &r.outcomes[r.sent.Add(1)-1]
	*o = outcome{turn: t, arrival: due, input: t.Input, cached: -1}
	return o
}

func (r *liveRun) ask(ctx context.Context, body []byte, o *outcome) {
	if o.err = r.send(ctx, body, r.start, o); o.err != nil {
		r.failed.Add(1)
	}
	ended := r.ended.Add(1)
	r.Progress(fmt.Sprintf("%d of %d requests have ended, %d failed, %d are open", ended, len(r.outcomes), r.failed.Load(), r.sent.Load()-ended))
}

func (l *Live) findModel(ctx context.Context) error {
	if l.Model != "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, modelsTimeout)
	defer cancel()
	body, err := l.call(ctx, http.MethodGet, "/v1/models", nil)
	if err != nil {
		return fmt.Errorf("listing the models: %w", err)
	}
	defer body.Close()
	var models struct{ Data []struct{ ID string } }
	if json.NewDecoder(io.LimitReader(body, maxReplyBytes)).Decode(&models) != nil || len(models.Data) == 0 {
		return fmt.Errorf("%s/v1/models lists no model; name one with --model", l.URL)
	}
	l.Model = models.Data[0].ID
	return nil
}

// call returns the body of an answer with status 200.
func (l *Live) call(ctx context.Context, method, path string, body []byte) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, l.URL+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	if l.APIKey != "" {
		request.Header.Set("Authorization", "Bearer "+l.APIKey)
	}
	response, err := l.client.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		defer response.Body.Close()
		text, _ := io.ReadAll(io.LimitReader(response.Body, 300)) // the status is enough if this fails
		return nil, fmt.Errorf("%s answered %d: %q", path, response.StatusCode, bytes.TrimSpace(text))
	}
	return response.Body, nil
}

// Common tokenizers make one token of each of these, with its leading space.
var words = strings.Fields(`the of and to in is it you that he was for on are with as his they be at one have this from or
	had by not but what some we can out other were all there when up use your how said an each she which do their time if
	will way about many then them would like so these her long make thing see him two has look more day could go come did`)

// body makes up a prompt in which equal ids give equal blocks. An adapter's prompts are
// made different from all others, as the adapter would make them, and go to the one model.
func (l *Live) body(r *Request, blockTokens int) []byte {
	// These ids are ordinary text in byte-level vocabularies and in larger ones.
	const firstToken, tokens = 32, 95
	var (
		ids  []int
		text strings.Builder
	)
	for i, id := range r.Blocks {
		random := rand.NewPCG(xxh3.HashStringSeed(r.Adapter, l.Seed), uint64(id))
		for range min(blockTokens, r.Input-i*blockTokens) {
			if draw := int(random.Uint64() >> 40); l.Text {
				text.WriteByte(' ')
				text.WriteString(words[draw%len(words)])
			} else {
				ids = append(ids, firstToken+draw%tokens)
			}
		}
	}
	fields := map[string]any{
		"model": l.Model, "max_tokens": r.Output, "ignore_eos": true,
		"stream": true, "stream_options": map[string]bool{"include_usage": true},
	}
	if l.Text {
		fields["messages"] = []map[string]string{{"role": "user", "content": text.String()}}
	} else {
		fields["prompt"] = ids
	}
	body, _ := json.Marshal(fields) // all of these types can be marshalled
	return body
}

func (l *Live) send(ctx context.Context, body []byte, start time.Time, o *outcome) error {
	ctx, cancel := context.WithTimeout(ctx, l.Timeout)
	defer cancel()
	path := "/v1/completions"
	if l.Text {
		path = string(openai.Chat)
	}
	stream, err := l.call(ctx, http.MethodPost, path, body)
	if err != nil {
		return err
	}
	defer stream.Close()
	scanner := bufio.NewScanner(stream)
	scanner.Buffer(nil, maxReplyBytes)
	done := false
	for scanner.Scan() { // to the very end, so that the connection can be used again
		data, isEvent := bytes.CutPrefix(scanner.Bytes(), []byte("data:"))
		if data = bytes.TrimSpace(data); !isEvent || done {
			continue
		}
		if done = string(data) == "[DONE]"; !done {
			if err := o.readEvent(data, time.Since(start)); err != nil {
				return err
			}
		}
	}
	if !done || o.end == 0 {
		return cmp.Or(scanner.Err(), errors.New("the answer was not a whole stream of tokens"))
	}
	return nil
}

func (o *outcome) readEvent(data []byte, now time.Duration) error {
	var event struct {
		Choices []struct {
			Delta        struct{ Role, Content string }
			FinishReason string `json:"finish_reason"`
		}
		Usage *struct {
			Prompt  int `json:"prompt_tokens"`
			Output  int `json:"completion_tokens"`
			Details struct {
				Cached *int `json:"cached_tokens"`
			} `json:"prompt_tokens_details"`
		}
		Error any
	}
	if json.Unmarshal(data, &event) != nil || event.Error != nil {
		return fmt.Errorf("the stream broke off with %.300q", data)
	}
	// A chat opens with its role alone, which some engines send before the prefill.
	if c := event.Choices; len(c) > 0 && (c[0].Delta.Role == "" || c[0].Delta.Content != "" || c[0].FinishReason != "") {
		o.firstToken, o.end = cmp.Or(o.firstToken, now), now
		o.output++
	}
	if usage := event.Usage; usage != nil {
		o.input, o.output = cmp.Or(usage.Prompt, o.input), cmp.Or(usage.Output, o.output)
		if usage.Details.Cached != nil {
			o.cached = *usage.Details.Cached
		}
	}
	return nil
}
