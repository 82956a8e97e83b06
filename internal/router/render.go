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
	if failed {
		r.startTrial(m, renderer, body.Endpoint)
	}
	return ids
}

// startTrial stops the rendering of all requests if the engine fails on a trial one too, since the first fault may
// have been that request's own. It runs apart from the caller, who might not last through a second timeout.
func (r *Router) startTrial(m *model, renderer pool.Decision, endpoint openai.Endpoint) {
	r.membership.Lock()
	defer r.membership.Unlock()
	if r.stopped || !m.onTrial.CompareAndSwap(false, true) {
		return
	}
	r.tasks.Go(func() {
		defer m.onTrial.Store(false)
		trial, _ := openai.Parse(endpoint, []byte(trialBodies[endpoint])) // they are valid
		if _, failed := r.renderOn(m.background, &renderer, trial); failed {
			m.renderAfter.Store(r.now().Add(renderBackoff).UnixNano())
		}
	})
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
