package router

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router/pool"
)

const (
	renderTimeout = 2 * time.Second
	renderBackoff = 10 * time.Second
)

// trialBodies are requests that any engine can render, if it renders at all.
var trialBodies = map[openai.Endpoint]string{
	openai.Chat:        `{"messages":[{"role":"user","content":"Hi"}]}`,
	openai.Completions: `{"prompt":"Hi"}`,
}

// render asks a worker for the tokens, and returns nil if none can tell in time. That runs no
// model and leaves nothing in the worker's cache, so a query may do it too.
func (r *Router) render(ctx context.Context, m *model, body *openai.Request) [][]uint32 {
	if !body.Endpoint.IsCompletion() || !m.mayRender(r.now()) {
		return nil
	}
	renderer, err := m.query(r.now(), &pool.Request{Prompts: []pool.Prompt{{Length: 1}}, Hash: uint64(len(body.Body))})
	if err != nil {
		return nil
	}
	ids, failed := r.renderOn(ctx, &renderer, body)
	// The fault may be this request's own, so only a trial that fails too stops the rendering of others.
	if failed && m.onTrial.CompareAndSwap(false, true) {
		defer m.onTrial.Store(false)
		trial, _ := openai.Parse(body.Endpoint, []byte(trialBodies[body.Endpoint])) // they are valid
		if _, failed := r.renderOn(ctx, &renderer, trial); failed {
			m.renderAfter.Store(r.now().Add(renderBackoff).UnixNano())
		}
	}
	return ids
}

// renderOn does not call it a failure if the engine finds the request invalid, or the caller leaves.
func (r *Router) renderOn(ctx context.Context, renderer *pool.Decision, body *openai.Request) (ids [][]uint32, failed bool) {
	deadline, cancel := context.WithTimeout(ctx, r.renderTimeout)
	defer cancel()
	ids, err := renderer.Addressing.Render(deadline, &engine.Client{URL: renderer.URL, HTTP: r.config.HTTP}, body, renderer.Target)
	if err == nil {
		return ids, false
	}
	refusal, refused := errors.AsType[*engine.StatusError](err)
	invalid := refused && refusal.Status < http.StatusInternalServerError && !errors.Is(err, engine.ErrUnsupported)
	return nil, !invalid && ctx.Err() == nil
}

func (m *model) mayRender(now time.Time) bool { return now.UnixNano() >= m.renderAfter.Load() }
