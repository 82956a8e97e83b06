package router

import (
	"context"
	"slices"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/router/tokens"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/tokenizer"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Request is a request to place, from any door.
type Request struct {
	Model string // a base model or an adapter; may be empty if there is only one model
	Salt  string // as the engine will get it

	Tenant string  // empty if there are no tenants
	Weight float64 // its share of a busy fleet; 0 means 1

	// Exactly one of these holds the prompt.
	Body     *openai.Request
	TokenIDs []uint32

	Session  string          // the client's name for its conversation, if it gave one
	Previous *StoredResponse // what the prompt continues, if that is known

	Pin, PrefillPin         string // the id or instance id of the one worker to answer, and to run the prompt
	PinRank, PrefillPinRank *int   // nil for any
	// Subset says, by its URL, whether a gateway can send the request to a worker. With nil, it can to all.
	Subset func(url string) bool

	Workers    []string // ids to choose from; empty for all
	Priority   int      // higher leaves the queue first
	Candidates int      // how many of the best to report
	QueryOnly  bool     // it will not be booked, so planning it must write nothing
}

// A Plan is a request resolved, tokenized and hashed. It never changes, and can be queried or booked any number of times.
type Plan struct {
	Scope  block.Scope
	Batch  bool // it has several prompts
	Pinned bool // it has no free choice of worker

	resolvedModel
	tokens    []tokens.Result // for request.Prompts, and then for each of request.Variants
	preamble  uint64          // see StoredResponse
	salt      string
	generates bool
	request   pool.Request
	expected  monitor.Result  // the part that is known before booking
	attempt   monitor.Attempt // likewise
}

// Plan does all the work on a request that does not depend on load.
func (r *Router) Plan(ctx context.Context, request Request) (*Plan, error) {
	resolved, err := r.resolve(ctx, &request)
	if err != nil {
		return nil, err
	}
	p := &Plan{resolvedModel: resolved, salt: request.Salt, Scope: block.NewScope(resolved.model.name, resolved.adapter, request.Salt)}
	p.request = pool.Request{
		Adapter: p.adapter, AdapterSource: p.source, Workers: request.Workers, Tenant: request.Tenant, Weight: request.Weight,
		Priority: request.Priority, Candidates: request.Candidates, PrefillEnd: scheduler.Estimated,
	}
	if err := p.model.resolveWorkers(&request, &p.request); err != nil {
		return nil, err
	}
	p.Pinned = len(p.request.Workers) > 0 || request.PinRank != nil
	if err := p.model.keepToSubset(request.Subset, &p.request); err != nil {
		return nil, err
	}
	if request.Body == nil {
		p.tokens = []tokens.Result{tokens.Given(request.TokenIDs)}
	} else {
		p.readBody(ctx, &request)
		p.request.Avoid = pool.NewIDs(p.unfitWorkers(r.now(), request.Body.Endpoint)...)
	}
	p.expected.HasTenant = request.Tenant != ""
	for i := range p.tokens {
		p.tokens[i].Trim(p.model.tokenizer.Context())
	}
	p.Batch = len(p.tokens[0].Prompts) > 1
	if request.Body != nil {
		if err := request.Body.CheckTokenData(p.ExactTokens); err != nil {
			return nil, err
		}
	}
	if err := p.planSplit(&request, r.config.Split); err != nil {
		return nil, err
	}
	p.hash(&request)
	p.attempt.Hash, p.attempt.Pinned = p.request.Hash, p.Pinned
	return p, nil
}

// PlanLoad plans a request with no prompt, which takes an adapter to the worker that a real one would choose.
func (r *Router) PlanLoad(version lora.Version) (*Plan, error) {
	resolved, err := r.Members.names.Load().resolveVersion(version)
	if err != nil {
		return nil, err
	}
	resolved.version.BaseModel = resolved.model.name
	return &Plan{resolvedModel: resolved, tokens: []tokens.Result{tokens.Given(nil)}, request: pool.Request{
		Prompts: []pool.Prompt{{Length: 1}}, Hash: xxh3.HashString(resolved.adapter), Adapter: resolved.adapter, AdapterSource: pool.Registry,
		AnyRole: true,
	}}, nil
}

// Query returns where a plan would go now. It books nothing, and loads no adapter.
func (r *Router) Query(p *Plan) (Decision, error) {
	d, err := p.model.query(r.now(), &p.request)
	if err != nil {
		return Decision{}, err
	}
	return p.decision(d), nil
}

// ExactTokens returns the engine's tokens for the plan's one prompt, or nil unless they are all of it, on every worker.
func (p *Plan) ExactTokens() []uint32 {
	first := p.tokens[0].Prompts[0].Tokens
	for i := range p.tokens {
		result := &p.tokens[i]
		if p.Batch || result.Guessed || !result.Prompts[0].Exact || i > 0 && !slices.Equal(result.Prompts[0].Tokens, first) {
			return nil
		}
	}
	return first
}

// Vocabulary returns the model's tokenizer, or nil if the router has none.
func (p *Plan) Vocabulary() *tokenizer.Tokenizer { return p.tokens[0].Vocabulary() }

func (p *Plan) readBody(ctx context.Context, given *Request) {
	body := given.Body
	p.tokens = p.model.tokenizer.Tokenize(ctx, &tokens.Request{
		Body: body, Scope: p.Scope, Session: given.Session, Workers: p.request.Workers, QueryOnly: given.QueryOnly,
	})
	batch := len(p.tokens[0].Prompts)
	p.tokens = slices.DeleteFunc(p.tokens, func(other tokens.Result) bool { return len(other.Prompts) != batch })
	p.request.Choices, p.request.MaxTokens = min(body.Choices, maxChoices), body.MaxTokens
	p.request.SkipQueue = p.request.SkipQueue || !body.Endpoint.RunsModel()
	if p.salt != "" && body.Endpoint.NeedsSalt() {
		p.request.SaltedOn = body.Endpoint
	}
	p.attempt = monitor.Attempt{Endpoint: body.Endpoint, BodyBytes: len(body.Body), MaxTokens: 1}
	if body.Endpoint.IsOpaque() { // it may generate, for any length of time
		p.attempt.MaxTokens = 0
	}
	if !body.Endpoint.Generates() {
		p.request.Route = body.Endpoint
		return
	}
	p.attempt.Streamed, p.attempt.MaxTokens = body.Stream, body.MaxTokens*p.request.Choices*batch
	if body.Stream {
		p.request.PrefillEnd = scheduler.Observed
	}
	p.generates, p.preamble = true, preambleOf(body, p.Scope)
	// Of a batch, an engine reports one prompt's cached tokens.
	p.expected.ShowsReuse = batch == 1 && body.Endpoint.IsCompletion() && !body.SkipsCache()
}

// unfitWorkers lists those that would refuse the plan on a route which engines differ on.
func (p *Plan) unfitWorkers(now time.Time, route openai.Endpoint) []string {
	if route.IsCompletion() {
		return nil
	}
	m := p.model
	m.mu.RLock()
	defer m.mu.RUnlock()
	ids := m.group.WithoutRoute(now, route)
	if p.adapter == "" {
		return ids
	}
	for _, w := range m.pool.Workers() {
		if !w.Addressing.TakesAdapter(route) {
			ids = append(ids, w.Status.ID)
		}
	}
	return ids
}

// maxChoices caps what one request can be charged. Engines refuse a larger n.
const maxChoices = 1 << 14

func (p *Plan) hash(given *Request) {
	request := &p.request
	p.model.mu.RLock()
	request.BlockSizes = p.model.pool.BlockSizes()
	p.model.mu.RUnlock()
	request.Prompts, request.Guessed = p.keyed(&p.tokens[0], given.Previous), p.tokens[0].Guessed
	for i := range p.tokens[1:] {
		other := &p.tokens[1+i]
		variant := pool.Variant{Workers: other.Workers, Prompts: p.keyed(other, given.Previous), Guessed: other.Guessed}
		request.Variants = append(request.Variants, variant)
	}
	if given.Session != "" {
		request.Session = block.Key(xxh3.HashStringSeed(given.Session, ^uint64(p.Scope.Seed()))) // another seed than any prompt's
	}
	// The whole prompt as one block, so that prompts too short for a key still spread.
	var whole [1]block.Key
	first := &p.tokens[0].Prompts[0]
	p.Scope.AppendKeys(whole[:0], first.Tokens, len(first.Tokens))
	request.Hash = uint64(whole[0])
	for _, item := range first.Items {
		request.Hash ^= item.ID
	}
}

func (p *Plan) keyed(result *tokens.Result, previous *StoredResponse) []pool.Prompt {
	prompts := make([]pool.Prompt, len(result.Prompts))
	for i, prompt := range result.Prompts {
		if prompt.Detached && previous != nil {
			prompts[i] = previous.continued(p, prompt.Length)
			continue
		}
		prompts[i] = pool.Prompt{Length: max(prompt.Length, 1), StandIns: prompt.StandIns}
		for _, size := range p.request.BlockSizes {
			if i < pool.MaxScoredPrompts {
				prompts[i].Keys = append(prompts[i].Keys, p.Scope.Seed().AppendChildrenWithMedia(nil, prompt.Tokens, size, prompt.Items))
			}
		}
	}
	return prompts
}

func (p *Plan) tokensFor(workerID string) *tokens.Result {
	return &p.tokens[1+p.request.VariantOf(workerID)]
}

// Decision is where a request should go.
type Decision struct {
	pool.Decision
	Model       string // the base model's canonical name
	EngineModel string // what to send as model
	TokenSource tokens.Source
	// Tokens are the first prompt's, as far as they are known and up to any media. The caller must not change them.
	Tokens []uint32
}

func (p *Plan) decision(d pool.Decision) Decision {
	d.Target.Salt = p.salt
	if d.Target.Adapter.EngineName == "" && p.adapter != "" {
		d.Target.Adapter = worker.Adapter{EngineName: p.adapter, Digest: p.version.Digest}
	}
	result := p.tokensFor(d.Worker)
	return Decision{
		Decision: d, Model: p.model.name, EngineModel: d.Addressing.EngineModel(d.Target),
		TokenSource: result.Source, Tokens: result.Prompts[0].Text(),
	}
}
