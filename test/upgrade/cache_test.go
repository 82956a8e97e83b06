//go:build upgrade

package upgrade

import (
	"net/http"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/test/rig"
)

// A prompt this long takes more time to compute than the load could make up for.
const (
	cachedTokens = 3200
	promptTokens = cachedTokens + 1
)

func completion(model string, prompt []uint32) rig.Body {
	return rig.Body{"model": model, "prompt": prompt, "max_tokens": 1}
}

// oldPrompt is one that an engine computed before anything was replaced.
func oldPrompt(engine int) rig.Body { return completion("demo", rig.Tokens(engine, promptTokens)) }

// sendDirectly has an engine compute the tenant's request, so that routers can know of that only from its agent.
func (f *fleet) sendDirectly(engine int, body rig.Body) {
	f.t.Helper()
	r := f.routers[0]
	r.Served(openai.Completions, body.With("prompt", "load the adapter"), "X-Kvrouter-Worker", rig.Name(engine))
	choice := r.Query(body.AsQuery().With("tenant", "search"))
	direct := body.With("model", choice.EngineModel).With("cache_salt", choice.CacheSalt)
	if reply := r.Do(http.MethodPost, f.engines[engine].URL()+string(openai.Completions), direct); reply.Status != http.StatusOK {
		f.t.Fatal("the engine answered ", reply)
	}
}

// checkRoutedTo has every router find a prompt on an engine, send it there, and get the hit that it promised.
func (f *fleet) checkRoutedTo(engine int, body rig.Body) {
	f.t.Helper()
	for _, r := range f.routers {
		r.AwaitCached(body.AsQuery().With("tenant", "search"), rig.Name(engine), cachedTokens)
	}
	for _, r := range f.routers {
		reply := r.Served(openai.Completions, body)
		if reply.Worker() != rig.Name(engine) || reply.Predicted() != cachedTokens || reply.Usage.Cached != cachedTokens {
			f.t.Fatalf("%s has a prompt for %s. A router of %v sent it to %s, promised %d cached tokens, and got %d",
				rig.Name(engine), body["model"], r.binary, reply.Worker(), reply.Predicted(), reply.Usage.Cached)
		}
	}
}
