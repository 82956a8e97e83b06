package monitor

import (
	"bytes"
	"maps"
	"net/http"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
)

// missingRoutes has, for each route, when each worker last said that it has no such route. The zero value is empty.
type missingRoutes map[openai.Endpoint]map[string]time.Time

// mayLackRoute is true of a 404 on a route that only some engines have, which says nothing of the worker's other work.
func (a *Attempt) mayLackRoute() bool {
	return a.Status == http.StatusNotFound && a.Endpoint != "" && !a.Endpoint.IsCompletion() && a.Endpoint != openai.Embeddings
}

// isUnknownRoute tells the 404 of a web framework or a proxy from that of a route, which names what was not found.
func isUnknownRoute(body []byte) bool {
	return !bytes.HasPrefix(bytes.TrimSpace(body), []byte("{")) || openai.ErrorMessage(body) == http.StatusText(http.StatusNotFound)
}

// noteRoute takes an attempt that is ending, while it still has its message.
func (g *Group) noteRoute(now time.Time, a *Attempt) {
	if a.FoundNoRoute = a.mayLackRoute() && isUnknownRoute(a.Message); !a.FoundNoRoute {
		return
	}
	if g.missingRoutes == nil {
		g.missingRoutes = missingRoutes{}
	}
	if g.missingRoutes[a.Endpoint] == nil {
		g.missingRoutes[a.Endpoint] = map[string]time.Time{}
	}
	workers := g.missingRoutes[a.Endpoint]
	maps.DeleteFunc(workers, func(_ string, at time.Time) bool { return now.Sub(at) >= memoryLife })
	workers[a.WorkerID()] = now
}

// WithoutRoute lists the workers that have lately been found to lack a route, in no order. It changes nothing.
func (g *Group) WithoutRoute(now time.Time, route openai.Endpoint) (ids []string) {
	for id, at := range g.missingRoutes[route] {
		if now.Sub(at) < memoryLife {
			ids = append(ids, id)
		}
	}
	return ids
}
