package discovery

import (
	"context"
	"slices"
	"strings"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const maxSpecBytes = 2048

// Add gives every replica a worker, until Remove. It may be repeated. It waits a moment for the
// worker to join, but the engine need not be up.
func (f *Follower) Add(ctx context.Context, text string) (worker.Spec, error) {
	text = strings.TrimSpace(text)
	if len(text) > maxSpecBytes {
		return worker.Spec{}, apierror.Invalid("spec", "spec is longer than %d bytes", maxSpecBytes)
	}
	spec, err := worker.ParseSpec(text)
	if err != nil {
		return spec, apierror.Invalid("spec", "%v", err)
	}
	id := spec.ID(spec.URL)
	err = f.added.change(ctx, func(texts []string) ([]string, error) {
		if slices.ContainsFunc(parseStored(texts), func(e endpoint) bool { return e.spec == spec }) {
			return texts, nil
		}
		return append(texts, text), f.checkFree(spec)
	})
	if err == nil {
		await(ctx, func() bool { return f.hasJoined(id) })
	}
	return spec, err
}

// checkFree refuses a worker whose id or URL another has.
func (f *Follower) checkFree(spec worker.Spec) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	id := spec.ID(spec.URL)
	for otherID, other := range f.entries {
		if (otherID == id || other.spec.URL == spec.URL) && !other.from.isEmpty() {
			return apierror.New(apierror.Conflict, "worker_exists", "worker %q at %s is already given with %s", otherID, other.spec.URL, other.from.name)
		}
	}
	if f.running[id] == nil && f.hasJoined(id) {
		return apierror.New(apierror.Conflict, "worker_exists", "worker %q has already joined through an agent outside this router", id)
	}
	return nil
}

// Remove undoes Add, or lets go of a worker that an empty answer left over. found is false if no source lists the worker.
// Its open requests go on.
func (f *Follower) Remove(ctx context.Context, id string) (found bool, err error) {
	hasID := func(text string) bool {
		spec, err := worker.ParseSpec(text)
		return err == nil && spec.ID(spec.URL) == id
	}
	err = f.added.change(ctx, func(texts []string) ([]string, error) {
		found = slices.ContainsFunc(texts, hasID)
		return slices.DeleteFunc(texts, hasID), nil
	})
	var e entry
	var listed, leftOver bool
	f.locked(func() {
		e, listed = f.entries[id]
		leftOver = listed && e.from.isEmpty()
	})
	switch {
	case leftOver:
		f.dropLeftOver(e.spec.URL)
	case listed && e.from != f.api:
		return true, apierror.New(apierror.Conflict, "worker_is_listed",
			"worker %q is given with %s, so it would come back; remove it there, or drain it", id, e.from.name)
	case err != nil || !found:
		return listed, err
	}
	await(ctx, func() (gone bool) {
		f.locked(func() { gone = f.running[id] == nil && !f.hasJoined(id) })
		return gone
	})
	return true, nil
}

// await lets a change take effect before its caller is answered, so that the next call sees it.
func await(ctx context.Context, done func() bool) {
	ctx, cancel := context.WithTimeout(ctx, joinWait)
	defer cancel()
	repeat(ctx, tickInterval/10, func() {
		if done() {
			cancel()
		}
	})
}
