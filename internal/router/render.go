package router

import (
	"context"
	"errors"
	"time"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router/pool"
)

const (
	renderTimeout = 2 * time.Second
	renderBackoff = 10 * time.Second
)

// render asks a worker for the tokens, and returns nil if none can tell in time.
func (r *Router) render(ctx context.Context, m *model, body *openai.Request) [][]uint32 {
	if !body.Endpoint.IsCompletion() || !m.mayRender(r.now()) {
		return nil
	}
	renderer, err := m.query(r.now(), &pool.Request{Prompts: []pool.Prompt{{Length: 1}}, Hash: uint64(len(body.Body))})
	if err != nil {
		return nil
	}
	deadline, cancel := context.WithTimeout(ctx, renderTimeout)
	defer cancel()
	ids, err := renderer.Addressing.Render(deadline, r.client(renderer.URL), body, renderer.Target)
	if err == nil {
		return ids
	}
	// A request that the engine refuses says nothing about the next one.
	refusal, refused := errors.AsType[*engine.StatusError](err)
	if ctx.Err() == nil && (!refused || refusal.Status >= 500 || errors.Is(err, engine.ErrUnsupported)) {
		m.renderAfter.Store(r.now().Add(renderBackoff).UnixNano())
	}
	return nil
}

func (m *model) mayRender(now time.Time) bool { return now.UnixNano() >= m.renderAfter.Load() }

func (r *Router) client(url string) *engine.Client {
	return &engine.Client{URL: url, HTTP: r.config.HTTP}
}
