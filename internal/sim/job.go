package sim

import (
	"cmp"
	"errors"
	"math"
	"sync/atomic"

	"github.com/kvrouter/kvrouter/internal/sim/core"
)

// job is the work of one request: n choices for each of its prompts.
type job struct {
	process *process
	request *request
	target
	sampling
	choices []*choice
	wake    chan struct{}
	// wasHandedOver says that another worker computed the prompt, and so its hit is the one to report.
	wasHandedOver bool

	// onToken appends the events for one token to a stream. It is nil otherwise.
	onToken func(c *choice, position int)
}

// choice is one sequence in the engine. The rank reports to its atomic fields.
type choice struct {
	job       *job
	index     int
	request   core.Request
	pieces    []string // the text of each output token
	sent      int
	generated atomic.Int64
	cached    atomic.Int64
}

func (c *choice) report(progress core.Progress) {
	if !c.job.wasHandedOver {
		c.cached.Store(int64(progress.CachedTokens))
	}
	c.generated.Store(int64(progress.Generated))
	if c.job.stream || progress.Done {
		select {
		case c.job.wake <- struct{}{}:
		default:
		}
	}
}

func (c *choice) promptTokens() []uint32 { return c.request.Tokens[:c.request.Length] }
func (c *choice) outputTokens() []uint32 { return c.request.Tokens[c.request.Length:] }

// newJob reads what all inference routes share. Prompts are added next.
func newJob(p *process, r *request) (j *job, err error) {
	j = &job{process: p, request: r, wake: make(chan struct{}, 1)}
	if j.sampling, err = r.sampling(p.config.Engine); err != nil {
		return nil, err
	}
	j.target, err = findTarget(p, r)
	return j, err
}

// addPrompt adds a prompt's choices. The reply to a chat starts a new text; a
// completion continues one.
func (j *job) addPrompt(prompt core.Prompt, continues bool) error {
	p := j.process
	length, limit := len(prompt.Tokens), p.config.ContextLength
	switch {
	case length == 0:
		return invalid("prompt", "The decoder prompt cannot be empty")
	case len(j.choices)+j.n > maxChoices:
		return invalid("prompt", "A request can have at most %d choices in all.", maxChoices)
	case max(j.maxTokens, 1) > limit-length:
		return invalid("input_tokens", "This model's maximum context length is %d tokens. However, you requested %d output tokens and "+
			"your prompt contains %d input tokens. Please reduce the length of the input prompt. (parameter=input_tokens, value=%d)",
			limit, j.maxTokens, length, length)
	}
	prompt.Scope, prompt.Length = j.scope, length
	output := cmp.Or(j.maxTokens, min(p.config.OutputTokens, limit-length))
	for variant := range j.n {
		next := &choice{job: j, index: len(j.choices), request: core.Request{Prompt: prompt, OutputTokens: output, SkipCache: j.skipCache}}
		next.request.Tokens, next.pieces = p.words.write(prompt.Tokens, output, variant, continues)
		j.choices = append(j.choices, next)
	}
	return nil
}

func (j *job) finishReason() string {
	if j.maxTokens > 0 {
		return "length"
	}
	return "stop"
}

// usage is a finished job's counts of tokens.
type usage struct {
	prompt, output int
	cached         int
	created        int  // prompt tokens that this request added to the cache
	hasCached      bool // the engine reports cached tokens
}

// usage counts each prompt once. Like vLLM, it gives the cached tokens of only
// one prompt of a batch.
func (j *job) usage() usage {
	p := j.process
	u := usage{hasCached: !p.Faults().NoCachedTokens}
	for _, ch := range j.choices {
		u.output += len(ch.pieces)
		if ch.index%j.n != 0 {
			continue
		}
		u.prompt += ch.request.Length
		if p.config.Engine != VLLM {
			u.cached += int(ch.cached.Load())
		} else if ch.index == 0 || !j.stream {
			u.cached = int(ch.cached.Load())
		}
	}
	u.created = max(0, u.prompt-u.prompt%p.config.BlockSize-u.cached)
	return u
}

// tokensPerWrite bounds the buffer of a stream whose tokens are all ready.
const tokensPerWrite = 128

var errCut = errors.New("the response was cut by a fault")

// run computes a job, and streams it if it is one. What ends the stream is left
// for the caller to append and write.
func (j *job) run(w *reply) (err error) {
	p, r := j.process, j.request
	p.record.open.Add(1)
	j.rank.open.Add(int64(len(j.choices)))
	defer func() {
		if err != nil {
			j.rank.abort(j.choices)
			p.record.aborted.Add(1)
		}
		j.rank.open.Add(-int64(len(j.choices)))
		p.record.open.Add(-1)
	}()
	for h := p.hold.Load(); h != nil && h.afterTokens == 0; h = p.hold.Load() {
		if err := r.await(h.released); err != nil {
			return err
		}
	}
	if j.rank.peers != nil && !j.skipCache {
		j.rank.peers.pull(r.Context(), r.fields, j.choices[0].request.Prompt)
	}
	if err := r.leg.begin(j); err != nil {
		return err
	}
	if err := j.rank.submit(j.choices); err != nil {
		return invalid("", "%v", err)
	}
	if j.stream {
		w.Header().Set("Content-Type", eventStream)
	}
	if err := j.follow(w); err != nil {
		return err
	}
	w.amend = r.leg.finish(j)
	return nil
}

// follow passes tokens on as they come, up to where a hold or a cut stops them.
func (j *job) follow(w *reply) error {
	p, sent, total := j.process, 0, 0
	for _, ch := range j.choices {
		total += len(ch.pieces)
	}
	for {
		pauseAt, cutAt := math.MaxInt, cmp.Or(p.faults.Load().CutAfterTokens, math.MaxInt)
		h := p.hold.Load()
		if h != nil {
			pauseAt = min(h.afterTokens, total)
		}
		taken := j.take(min(min(pauseAt, cutAt)-sent, tokensPerWrite))
		sent += taken
		next := j.wake
		switch {
		case sent >= cutAt:
			if j.stream {
				w.events = append(w.events, `data: {"id":"cut`...)
			}
			return errors.Join(errCut, j.flush(w))
		case sent >= pauseAt:
			next = h.released
		case sent == total:
			return nil
		}
		if err := j.flush(w); err != nil {
			return err
		}
		if taken == tokensPerWrite { // more may be ready
			continue
		}
		if err := j.request.await(next); err != nil {
			return err
		}
	}
}

// take passes on up to limit new tokens, from each choice in turn.
func (j *job) take(limit int) (taken int) {
	for before := -1; taken > before; {
		before = taken
		for _, ch := range j.choices {
			if taken >= limit || int64(ch.sent) >= ch.generated.Load() {
				continue
			}
			if j.stream {
				j.onToken(ch, ch.sent)
			}
			ch.sent++
			taken++
		}
	}
	return taken
}

func (j *job) flush(w *reply) error {
	if !j.stream {
		return nil
	}
	return w.flushEvents()
}
