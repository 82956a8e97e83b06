package lora

import (
	"maps"
	"slices"
	"sync"
)

// ProblemKind is a way in which an adapter's source no longer matches its current version.
type ProblemKind string

// The kinds of problem. They are label values of a metric.
const (
	SourceMissing ProblemKind = "source_missing"
	UpdateRefused ProblemKind = "update_refused"
)

// Fix says what an operator can do about it.
func (k ProblemKind) Fix() string {
	if k == SourceMissing {
		return "put the files back, or remove all such adapters with kvrouter lora prune; until then, only workers with a copy can serve it"
	}
	return "upload files that the engines accept; until then, the current version keeps serving"
}

// Problem is what this replica last found wrong with an adapter's source. The zero value is none.
type Problem struct {
	Kind  ProblemKind
	Cause string
}

// finding is a problem of one record. It no longer counts once the name has another current version.
type finding struct {
	Problem
	of Version
}

// problems holds the latest finding about each name.
type problems struct {
	mu     sync.RWMutex
	byName map[string]finding
}

func (p *problems) of(current Version) Problem {
	p.mu.RLock()
	defer p.mu.RUnlock()
	if found := p.byName[current.Name]; found.of.same(current) {
		return found.Problem
	}
	return Problem{}
}

// set replaces the problem of v's name, and returns the one before.
func (p *problems) set(v Version, problem Problem) (before Problem) {
	p.mu.Lock()
	defer p.mu.Unlock()
	before = p.byName[v.Name].Problem
	if problem.Kind == "" {
		delete(p.byName, v.Name)
	} else {
		p.byName[v.Name] = finding{problem, v}
	}
	return before
}

func (p *problems) dropIfRemoved(record Record) {
	if _, ok := record.current(); !ok {
		p.set(Version{Name: record.Name}, Problem{})
	}
}

// names returns those with a finding, sorted.
func (p *problems) names() []string {
	p.mu.RLock()
	defer p.mu.RUnlock()
	return slices.Sorted(maps.Keys(p.byName))
}
