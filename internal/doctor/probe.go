package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router/tokens"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// The outcomes of one check.
const (
	passed  = "ok"
	failed  = "failed"
	skipped = "skipped"
)

const (
	eventWait = 10 * time.Second
	// Where no events are expected, they are still given this long to prove otherwise.
	briefEventWait = time.Second
)

// A probe is one prompt. One with a Detail before it is sent is skipped.
type probe struct {
	*pb.Probe
	model, salt string
	scope       string // the part of the scope that it tries
	endpoint    openai.Endpoint
	body        []byte
	essential   bool   // no working engine refuses it
	twin        *probe // has the same body; if the engine refused that, this one takes the plain probe's

	request  call.Request
	first    answer
	answered bool
}

func outcome(ok bool) string {
	if ok {
		return passed
	}
	return failed
}

func (x *examination) probe(ctx context.Context) {
	x.pins = http.Header{call.WorkerHeader: {x.Id}}
	if pair := x.checkTransfer(ctx); !x.state.ServesAlone() {
		if pair == nil || x.onlyReceives() {
			return
		}
		x.pins = pair
	}
	unscoped, scoped := x.newProbes()
	x.sendTwice(ctx, unscoped)
	for _, p := range scoped {
		if p.twin != nil && !p.twin.answered {
			p.endpoint, p.body = unscoped[0].endpoint, unscoped[0].body
		}
		x.skipHiddenScope(ctx, p)
	}
	x.sendTwice(ctx, scoped)
}

func (x *examination) sendTwice(ctx context.Context, probes []*probe) {
	var sent []*probe
	for _, p := range probes {
		x.Probes = append(x.Probes, p.Probe)
		if p.Detail == "" && !x.has(probeFailed) && x.sendFirst(ctx, p) {
			sent = append(sent, p)
		}
	}
	x.checkEvents(ctx, sent)
	for _, p := range sent {
		x.checkReuse(ctx, p)
	}
}

func (x *examination) sendFirst(ctx context.Context, p *probe) bool {
	body, err := openai.Parse(p.endpoint, p.body)
	if err == nil {
		p.request = call.Request{Model: p.model, Salt: p.salt, Body: body, Header: x.pins}
		p.first, err = x.sender.send(ctx, p.request)
	}
	if err != nil {
		x.reportFailure(p, err)
		return false
	}
	p.answered = true
	x.checkTokens(ctx, p)
	if cached := p.first.usage.Cached; p.scope != "" && cached > p.first.usage.Prompt/2 {
		p.Reuse = failed
		cause := fmt.Sprintf("the engine ignores a request's %s: it reused %d tokens that were cached without it", p.scope, cached)
		if x.isGeneric() { // the OpenAI API promises no more
			x.warn("%s", cause)
		} else {
			x.report(worker.ScopeIgnored, "", "%s", cause)
		}
	}
	return true
}

// reportFailure lets an engine refuse what it need not support, such as a chat for a model without a template.
func (x *examination) reportFailure(p *probe, err error) {
	status := apierror.From(err).Kind.HTTPStatus()
	if refusal, ok := errors.AsType[*engine.StatusError](err); ok {
		status = refusal.Status
	}
	p.Detail = wordsOf(err)
	if !p.essential && (status == http.StatusBadRequest || status == http.StatusNotFound || status == http.StatusUnprocessableEntity) {
		x.warn("the %s probe was refused: %s", p.Name, p.Detail)
		return
	}
	x.report(probeFailed, "see the engine's log", "the %s probe got no answer: %s", p.Name, p.Detail)
}

func wordsOf(err error) string {
	if refusal, ok := errors.AsType[*engine.StatusError](err); ok {
		err = refusal.Explained()
	}
	return strings.ToValidUTF8(err.Error(), "\uFFFD")
}

// checkTokens compares id by id where the engine can render a prompt, and else by count.
func (x *examination) checkTokens(ctx context.Context, p *probe) {
	ours, theirs := p.first.PromptTokens, p.first.usage.Prompt
	switch {
	case p.first.TokenSource == tokens.FromBytes && x.state.Mode == worker.Predicted:
		x.warn("the router has no tokenizer for some of its prompts, so it goes by their bytes; name one with --tokenizer")
		return
	case p.first.TokenSource == tokens.FromBytes:
		p.Tokens = failed
		x.report(worker.TokensDiffer, "", "the router has no tokenizer for the %s probe, and the engine cannot render it", p.Name)
		return
	case !p.first.usage.HasPrompt:
		x.warn("its responses do not count prompt tokens, so the router's cannot be checked")
		return
	case p.first.TokenSource == tokens.FromEngine && !x.knows(worker.TokensDiffer):
		x.warn("the engine tokenizes some prompts for the router, at a round trip each; name the model's tokenizer with --tokenizer")
	}
	if p.Tokens = outcome(ours == theirs); ours != theirs {
		x.report(worker.TokensDiffer, "", "the router counts %d tokens in the %s probe, and the engine %d", ours, p.Name, theirs)
		return
	}
	ctx, cancel := context.WithTimeout(ctx, eventWait)
	defer cancel()
	rendered, err := x.dialect.Render(ctx, x.client, p.request.Body, p.first.Target)
	// A render route that disagrees with the engine's own count proves nothing.
	if err == nil && len(rendered) == 1 && len(rendered[0]) == theirs && !slices.Equal(rendered[0], p.first.Tokens) {
		p.Tokens = failed
		x.report(worker.TokensDiffer, "", "the router and the engine make as many tokens of the %s probe, but not the same ones", p.Name)
	}
}

func (x *examination) knows(kinds ...worker.ProblemKind) bool {
	return slices.ContainsFunc(x.state.Problems, func(p worker.Problem) bool { return slices.Contains(kinds, p.Kind) })
}

// checkEvents waits until the router's mirror holds each probe. Events cannot match tokens that are wrong, or a scope that is ignored.
func (x *examination) checkEvents(ctx context.Context, probes []*probe) {
	probes = slices.DeleteFunc(slices.Clone(probes), func(p *probe) bool {
		return p.Tokens == failed || p.Reuse == failed || p.first.TokenSource == tokens.FromBytes
	})
	ctx, cancel := context.WithTimeout(ctx, eventWait)
	defer cancel()
	start := time.Now()
	await(ctx, func() bool {
		probes = slices.DeleteFunc(probes, func(p *probe) bool {
			// Some models keep less than a whole prompt.
			if d, err := x.sender.query(ctx, p.request); err == nil && d.MirroredTokens > d.PromptTokens/2 {
				p.Events = passed
			}
			return p.Events == passed
		})
		x.refresh()
		hopeless := x.has(worker.EventsSilent) || x.state.Mode == worker.Predicted
		return len(probes) == 0 || hopeless && time.Since(start) > briefEventWait
	})
	// The router does not look at such a worker's events, and has said why.
	ignored := x.state.Mode == worker.Predicted && (x.isGeneric() || len(x.state.Problems) > 0)
	if ignored && !x.knows(worker.EventsSilent, worker.EventsUndecodable) {
		return
	}
	for _, p := range probes {
		p.Events = failed
		x.report(worker.EventsSilent, "", "no event announced the blocks of the %s probe", p.Name)
	}
}

// isGeneric is true of a server of which nothing is known, and so neither events nor salts are expected.
func (x *examination) isGeneric() bool { return x.dialect.Advice(worker.EventsSilent) == "" }

func (x *examination) checkReuse(ctx context.Context, p *probe) {
	second, err := x.sender.send(ctx, p.request)
	if err != nil {
		x.reportFailure(p, err)
		return
	}
	usage := second.usage
	p.Detail = fmt.Sprintf("%d tokens; the second copy reused %d", usage.Prompt, usage.Cached)
	switch {
	case second.Rank != p.first.Rank:
		p.Detail = "load sent the second copy to another rank"
	case !usage.HasCached:
		p.Reuse, p.Detail = failed, fmt.Sprintf("%d tokens; no cached tokens are reported", usage.Prompt)
		x.report(worker.NoCachedTokens, "", "its answer to a repeated prompt does not report cached tokens")
	case usage.Cached <= usage.Prompt/2 && usage.Prompt > 2*x.state.BlockSize:
		p.Reuse = failed
		x.report(worker.HitsNotDelivered, "", "it reused %d of the %d tokens of a prompt that it had just computed", usage.Cached, usage.Prompt)
	case p.Reuse != failed:
		p.Reuse = passed
	}
}
