// Package tokens turns one model's requests into tokens: with its own tokenizer if it can,
// else by asking an engine, and else from the request's bytes.
//
// Workers may run different engines, or different files during a rollout. Those that make the same tokens form a group,
// and a request is tokenized once for each group. Nearly always there is one.
//
// A Tokenizer is safe for concurrent use.
package tokens

import (
	"context"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/prompt"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/tokenizer"
)

// Source says where a request's tokens came from.
type Source string

// The sources, best first.
const (
	FromCaller    Source = "caller"
	FromTokenizer Source = "tokenizer"
	FromEngine    Source = "engine"
	FromBytes     Source = "bytes" // pseudo-tokens, which match predictions and never events
)

const (
	// maxStandIns bounds the tokens that are made up for one prompt, since a few bytes of request can name many items.
	maxStandIns = 1 << 20
)

// Config configures a Tokenizer. Every field is required.
type Config struct {
	Source prompt.Source // what it leaves out is taken from each worker
	Limit  *Limit
	// Renderer chooses one of the workers, or with none of all, to tokenize a request.
	Renderer      func(workers []string, hash uint64) (pool.Decision, error)
	RenderTimeout time.Duration
	HTTP          *http.Client
	Start         func(task func()) // runs it in the background
	Now           func() time.Time
	Log           *zap.Logger
}

// Tokenizer is one model's tokenizers and their fallbacks.
type Tokenizer struct {
	config     Config
	ctx        context.Context
	complaints rate.Sometimes

	views   atomic.Pointer[[]groupView]
	stale   atomic.Bool  // views is behind groups
	untried atomic.Int64 // first loads that have not ended
	wake    chan struct{}

	mu      sync.Mutex
	groups  []*group
	latest  *prompt.Encoder       // the last to be loaded
	doubted []*prompt.Encoder     // those that some worker differs from
	due     map[*Worker]time.Time // when each is to be loaded
	next    *prompt.Source        // from SetSource, until the goroutine that loads takes it

	// These belong to the goroutine that loads.
	places []string
	warned bool
}

// New returns a Tokenizer that loads in the background until ctx ends.
func New(ctx context.Context, config Config) *Tokenizer {
	t := &Tokenizer{
		config: config, ctx: ctx, complaints: rate.Sometimes{Interval: 10 * time.Minute},
		wake: make(chan struct{}, 1), due: map[*Worker]time.Time{},
	}
	t.stale.Store(true)
	if config.Source.Tokenizer != "" {
		t.untried.Add(1)
	}
	config.Start(t.keepLoading)
	return t
}

// Request is what to tokenize.
type Request struct {
	// Body may be shown to an engine. So whatever keeps tenants apart inside it, such as a media item's uuid,
	// must already be as the engine will get it.
	Body    *openai.Request
	Scope   block.Scope
	Session string   // the client's name for the conversation, if it gave one
	Workers []string // those that it may go to; empty for all
	// QueryOnly says that it will not be sent, so nothing may be remembered of its media or held against an engine.
	QueryOnly bool
}

// Prompt is one sequence that an engine will prefill.
type Prompt struct {
	Tokens []uint32 // may be fewer than Length
	Items  []block.MediaItem
	Length int
	Exact  bool // Tokens are the engine's, and would do in place of the request
	// StandIns counts the last of Tokens that are not the engine's. They name the prompt to predictions, but no event matches them.
	StandIns int
	// Detached says that the engine puts a stored conversation in front. Length then counts only what is added to it.
	Detached bool
}

// Text returns the engine's tokens up to the first media item.
func (p *Prompt) Text() []uint32 {
	if len(p.Items) > 0 {
		return p.Tokens[:p.Items[0].Start]
	}
	return p.Tokens[:len(p.Tokens)-p.StandIns]
}

func (p *Prompt) addStandIns(tokens []uint32) {
	p.Tokens, p.StandIns = append(p.Tokens, tokens...), p.StandIns+len(tokens)
	p.Length = len(p.Tokens)
}

// repeatHash spells a hash as so many tokens.
func repeatHash(hash xxh3.Uint128, count int) []uint32 {
	words := []uint32{uint32(hash.Lo), uint32(hash.Lo >> 32), uint32(hash.Hi), uint32(hash.Hi >> 32)}
	return slices.Repeat(words, count/len(words)+1)[:count]
}

// Result is a request's prompts for one group of workers, as well as they could be had.
type Result struct {
	Workers map[string]bool // the group's ids; nil if there is no other group
	Prompts []Prompt
	Source  Source
	Guessed bool // they are probably not the engine's tokens
	// MayBeStale says that they hold what was remembered of a URL, whose file may have changed since.
	MayBeStale bool
	Check
}

// Vocabulary returns the tokenizer of the result's group, or nil.
func (r *Result) Vocabulary() *tokenizer.Tokenizer {
	if r.group == nil || r.group.encoder == nil {
		return nil
	}
	return r.group.encoder.Tokenizer()
}

// Check is the small part of a Result that is held against the engine's answer.
type Check struct {
	// OwnCount is what our tokenizer says the engine's prompt_tokens will be; 0 if it cannot say.
	OwnCount int

	group    *group
	recalled []xxh3.Uint128 // the media items that came from the group's memory
	failure  *renderFailure
	// afterFetch is to be called once an engine has fetched the request's URLs. It does no I/O.
	afterFetch func()
}

// Compare takes what a worker reported of a request, and what was predicted.
func (c *Check) Compare(w *Worker, predicted *pool.Decision, usage openai.Usage) {
	miscounted := c.OwnCount > 0 && c.OwnCount != usage.Prompt
	if len(c.recalled) > 0 {
		miscounted = predicted.PromptTokens != usage.Prompt
	}
	missed := usage.HasCached && usage.Cached < predicted.MirroredTokens
	switch {
	case usage.HasPrompt && miscounted:
		w.noteMiscount()
	case usage.HasPrompt && c.OwnCount > 0:
		w.noteAgreement(c.group.encoder)
	}
	if usage.HasPrompt && c.afterFetch != nil {
		c.afterFetch()
	} else if usage.HasPrompt && len(c.recalled) > 0 && (miscounted || missed) {
		c.group.media.doubt(c.recalled)
	}
}

// Given is the result for a caller's own token ids.
func Given(ids ...[]uint32) Result { return Result{Prompts: exactPrompts(ids), Source: FromCaller} }

// Tokenize returns a result for each group of workers that the request may go to, and at least one. It never fails.
// All that it changes is what is remembered of text, which only saves time, and unless it is a query, of media.
func (t *Tokenizer) Tokenize(ctx context.Context, request *Request) []Result {
	if !request.Body.Endpoint.RunsModel() {
		return []Result{{Prompts: []Prompt{{Length: 1}}, Source: FromBytes}}
	}
	release := t.config.Limit.admitBody(ctx, request.Body)
	if release == nil {
		return []Result{undecoded(request.Body)}
	}
	defer release()
	if request.Body.Endpoint.IsOpaque() {
		return []Result{{Prompts: []Prompt{{Length: prompt.EstimateLength(request.Body)}}, Source: FromBytes}}
	}
	groups := t.currentGroups()
	results := make([]Result, 0, len(groups))
	for i, g := range groups {
		wanted := len(request.Workers) == 0 || slices.ContainsFunc(request.Workers, func(id string) bool { return g.has[id] })
		if wanted || i == len(groups)-1 && len(results) == 0 {
			result := t.tokenizeFor(ctx, g, request)
			result.Workers, result.group = g.has, g.group
			results = append(results, result)
		}
	}
	return results
}

func (t *Tokenizer) tokenizeFor(ctx context.Context, g groupView, request *Request) Result {
	body := request.Body
	encoded := t.encode(ctx, g, request)
	if len(encoded) == 1 && encoded[0].Media != nil {
		return t.withMedia(ctx, g, request, &encoded[0])
	}
	own := ownResult(encoded, request.Session)
	if len(encoded) > 0 && !g.differs {
		return own
	}
	if ids, ok := openai.TokenPrompts(body); ok {
		return Given(ids...)
	}
	media := prompt.SummarizeMedia(body)
	hasMedia := media.Count > 0
	switch {
	case media.Fetched || hasMedia && g.predictsMedia:
	case hasMedia: // token ids alone would not tell one item from another
		call := mediaCall{group: g, subject: xxh3.Uint128{Hi: uint64(request.Scope.Seed()), Lo: media.First}, query: request.QueryOnly}
		if rendered, ok := t.renderMedia(ctx, call, body); ok {
			return Result{Prompts: []Prompt{renderedPrompt(rendered.Tokens, rendered.Spans)}, Source: FromEngine}
		}
	default:
		ids, failure := t.render(ctx, g, body)
		if len(ids) > 0 {
			return Result{Prompts: exactPrompts(ids), Source: FromEngine, Check: own.Check}
		}
		own.failure = failure
	}
	own.Guessed = true
	if len(encoded) == 0 {
		own.Prompts, own.Source = estimate(request, hasMedia), FromBytes
	}
	return own
}

// ownResult lets a session's name stand in for what our tokenizer cannot tell of a prompt.
func ownResult(encoded []prompt.Prompt, session string) Result {
	result := Result{Prompts: make([]Prompt, len(encoded)), Source: FromTokenizer}
	exact := true
	for i, p := range encoded {
		result.Prompts[i] = Prompt{Tokens: p.Tokens, Length: p.Length, Exact: p.Exact, Detached: p.Detached}
		result.OwnCount, exact = result.OwnCount+p.Length, exact && p.Exact
	}
	if exact {
		return result
	}
	result.OwnCount = 0
	if p := &result.Prompts[0]; session != "" && len(encoded) == 1 && len(p.Tokens) < p.Length {
		p.addStandIns(repeatHash(xxh3.HashString128(session), min(p.Length-len(p.Tokens), maxStandIns)))
	}
	return result
}

// estimate goes by the request's bytes. Those of a media item's URL may change from turn to turn, so a session's name wins there.
func estimate(request *Request, hasMedia bool) (prompts []Prompt) {
	for _, p := range prompt.Estimate(request.Body) {
		if hasMedia && request.Session != "" {
			p.Tokens = repeatHash(xxh3.HashString128(request.Session), min(p.Length, maxStandIns))
		}
		prompts = append(prompts, Prompt{Tokens: p.Tokens, Length: p.Length, Detached: p.Detached})
	}
	if len(prompts) == 0 {
		return []Prompt{{Length: len(request.Body.Body) / 4}}
	}
	return prompts
}

func exactPrompts(ids [][]uint32) []Prompt {
	prompts := make([]Prompt, len(ids))
	for i, tokens := range ids {
		prompts[i] = Prompt{Tokens: tokens, Length: len(tokens), Exact: true}
	}
	return prompts
}

func (t *Tokenizer) encode(ctx context.Context, g groupView, request *Request) []prompt.Prompt {
	if g.encoder == nil {
		return nil
	}
	release := t.config.Limit.admitText(ctx, request.Body)
	if release == nil {
		return nil
	}
	defer release()
	prompts, err := g.encoder.EncodeWithin(request.Body, request.Scope, prompt.Limits{Context: g.context, TextBytes: t.config.Limit.textBytes()})
	if err != nil {
		t.complaints.Do(func() {
			t.config.Start(func() {
				t.config.Log.Info("a request cannot be tokenized here, so the engine or its bytes stand in", zap.Error(err))
			})
		})
		return nil
	}
	return prompts
}
