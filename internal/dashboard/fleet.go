package dashboard

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/explain"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// fleetCounts are of one model's workers, or of all.
type fleetCounts struct {
	Workers  int `json:"workers"`
	Healthy  int `json:"healthy"`
	Exact    int `json:"exact"`
	Requests int `json:"requests"` // that all replicas have booked
	Queued   int `json:"queued"`   // on this one
	serving  int // healthy, and not draining
}

func (c *fleetCounts) add(other fleetCounts) {
	c.Workers += other.Workers
	c.Healthy += other.Healthy
	c.Exact += other.Exact
	c.Requests += other.Requests
	c.Queued += other.Queued
	c.serving += other.serving
}

// countByModel counts under "" the workers whose model is not known.
func countByModel(workers []*pb.Worker, pools []router.PoolState) map[string]fleetCounts {
	counts := map[string]fleetCounts{}
	for _, pool := range pools {
		counts[pool.Model] = fleetCounts{Queued: pool.Queued}
	}
	for _, w := range workers {
		c := counts[w.Model]
		c.Workers++
		c.Requests += int(w.ActiveRequests)
		if w.Healthy {
			c.Healthy++
		}
		if w.Healthy && !w.Draining {
			c.serving++
		}
		if w.Healthy && w.Mode == string(worker.Exact) {
			c.Exact++
		}
		counts[w.Model] = c
	}
	return counts
}

type headline struct {
	Text string `json:"text"`
	Tone string `json:"tone"` // good, caution or bad
}

// headlineOf says the worst that is true of the whole fleet, and then what ails the router itself.
func headlineOf(byModel map[string]fleetCounts, readiness string, routerProblems []*pb.Problem) headline {
	var all fleetCounts
	var unserved []string
	for _, model := range slices.Sorted(maps.Keys(byModel)) {
		all.add(byModel[model])
		if model != "" && byModel[model].serving == 0 {
			unserved = append(unserved, model)
		}
	}
	var parts []string
	tone := "bad"
	switch {
	case all.Workers == 0:
		parts = append(parts, "down: there is no worker")
	case all.Healthy == 0:
		parts = append(parts, "down: no worker is healthy")
	case all.serving == 0:
		parts = append(parts, "down: every healthy worker is draining")
	case len(unserved) == 1:
		parts = append(parts, "down for "+unserved[0]+": no worker serves it")
	case len(unserved) > 1:
		parts = append(parts, fmt.Sprintf("down for %d models: no worker serves them", len(unserved)))
	case all.Healthy < all.Workers:
		parts, tone = append(parts, fmt.Sprintf("%d of %d workers out of service", all.Workers-all.Healthy, all.Workers)), "caution"
	default:
		tone = "caution"
	}
	switch {
	case len(routerProblems) > 0:
		parts = append(parts, "router problem: "+routerProblems[0].Kind)
	case readiness != "ready" && len(parts) == 0: // else it would only repeat that workers are missing
		parts = append(parts, readiness)
	}
	if len(parts) == 0 {
		return headline{"live", "good"}
	}
	return headline{strings.Join(parts, " · "), tone}
}

// A problemGroup is the problems of one kind that need the same fix.
type problemGroup struct {
	Kind    string       `json:"kind"`
	Fix     string       `json:"fix"`
	Severe  bool         `json:"severe"` // it keeps requests from the workers
	Causes  []causeGroup `json:"causes"`
	LeftOut int          `json:"left_out"` // workers past maxGroupWorkers
	workers int
}

type causeGroup struct {
	Cause   string   `json:"cause"`
	Workers []string `json:"workers,omitempty"` // none for a problem of the router's own
}

// groupProblems keeps the order of the workers, but for putting the severe groups first.
func groupProblems(workers []*pb.Worker, routerProblems []*pb.Problem) []*problemGroup {
	var severe, others []*problemGroup
	groups := map[[2]string]*problemGroup{}
	groupOf := func(p *pb.Problem, isSevere bool) *problemGroup {
		key := [2]string{p.Kind, p.Fix}
		if groups[key] == nil {
			groups[key] = &problemGroup{Kind: p.Kind, Fix: p.Fix, Severe: isSevere}
			if isSevere {
				severe = append(severe, groups[key])
			} else {
				others = append(others, groups[key])
			}
		}
		return groups[key]
	}
	for _, p := range routerProblems {
		group := groupOf(p, false)
		group.Causes = append(group.Causes, causeGroup{Cause: p.Cause})
	}
	for _, w := range workers {
		for _, p := range w.Problems {
			groupOf(p, p.Kind == explain.Health(w)).add(w.Id, p.Cause)
		}
	}
	return cut(append(severe, others...), maxProblemGroups)
}

func (g *problemGroup) add(id, cause string) {
	if g.workers >= maxGroupWorkers {
		g.LeftOut++
		return
	}
	g.workers++
	if i := slices.IndexFunc(g.Causes, func(c causeGroup) bool { return c.Cause == cause }); i >= 0 {
		g.Causes[i].Workers = append(g.Causes[i].Workers, id)
	} else {
		g.Causes = append(g.Causes, causeGroup{cause, []string{id}})
	}
}
