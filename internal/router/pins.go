package router

import (
	"strconv"
	"strings"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/router/pool"
)

// IsPinned reports whether the request chooses any worker or rank itself.
func (r *Request) IsPinned() bool {
	return r.Pin != "" || r.PinRank != nil || r.PrefillPin != "" || r.PrefillPinRank != nil
}

// resolveWorkers applies a pin, and refuses a choice of workers that names none of this model's.
func (m *model) resolveWorkers(given *Request, request *pool.Request) error {
	request.Rank, request.PrefillRank = given.PinRank, given.PrefillPinRank
	if given.Pin == "" && len(request.Workers) == 0 {
		return nil
	}
	m.mu.RLock()
	defer m.mu.RUnlock()
	if given.Pin != "" {
		id := m.pinnedID(given.Pin)
		request.Workers, request.Pinned, request.SkipQueue = []string{id}, true, true
		if w, rank := m.members[id], given.PinRank; w != nil && rank != nil && *rank >= len(w.Ranks) {
			return apierror.New(apierror.NotFound, "worker_not_found", "worker %s has no rank %d; its last is %d", id, *rank, len(w.Ranks)-1)
		}
	}
	for _, id := range request.Workers {
		if m.members[id] != nil {
			return nil
		}
	}
	return apierror.New(apierror.NotFound, "worker_not_found", "model %q has no worker %.300q", m.name, strings.Join(request.Workers, ", "))
}

func (m *model) pinnedID(pin string) string {
	if instance, err := strconv.ParseUint(pin, 10, 64); err == nil && m.members[pin] == nil && m.byInstance[instance] != nil {
		return m.byInstance[instance].id
	}
	return pin
}

// keepToSubset narrows a request's workers to those that a gateway allows. Unlike a pin, that is not the sender's choice.
func (m *model) keepToSubset(allows func(url string) bool, request *pool.Request) error {
	if allows == nil {
		return nil
	}
	asked := pool.NewIDs(request.Workers...)
	m.mu.RLock()
	defer m.mu.RUnlock()
	var ids []string
	for id, w := range m.members {
		if allows(w.Status.URL) && (len(request.Workers) == 0 || asked.Has(id)) {
			ids = append(ids, id)
		}
	}
	if len(ids) == 0 {
		return apierror.New(apierror.Unavailable, "no_worker", "no worker that could take the request is in the gateway's subset of endpoints")
	}
	request.Workers = ids
	return nil
}
