package router

import (
	"context"
	"time"

	"github.com/kvrouter/kvrouter/internal/router/pool"
)

// Query returns where a request would go now. It books nothing, and neither resolves nor loads an adapter.
func (r *Router) Query(ctx context.Context, request Request) (Decision, error) {
	s, err := r.lookUp(ctx, request.Model)
	if s, err = r.orForwarded(request.Model, s, err); err != nil {
		return Decision{}, err
	}
	p, err := r.plan(ctx, &request, s)
	if err != nil {
		return Decision{}, err
	}
	d, err := s.model.query(r.now(), &p.request)
	if err != nil {
		return Decision{}, err
	}
	return p.decision(&d), nil
}

func (m *model) query(now time.Time, request *pool.Request) (pool.Decision, error) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.pool.Query(now, request)
}
