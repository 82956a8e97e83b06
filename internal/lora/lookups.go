package lora

import (
	"context"
	"maps"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

// Any client can name any model, so look-ups are limited: a flood of made-up names
// must not become a flood of calls to S3.
const (
	lookupsPerSecond = 50
	lookupBurst      = 200
	maxLookups       = 1024 // running or remembered
	rememberFor      = 3 * time.Second
)

// lookups runs one look-up per name at a time, and remembers those that failed.
type lookups struct {
	ctx     context.Context // outlives each caller, so that one that gives up harms no other
	cancel  context.CancelFunc
	running sync.WaitGroup
	limiter *rate.Limiter

	mu     sync.Mutex
	byName map[string]*lookup
}

type lookup struct {
	done    chan struct{}
	version Version
	err     error
	expires time.Time // zero while it runs
}

func (l *lookup) expired() bool { return !l.expires.IsZero() && time.Now().After(l.expires) }

func newLookups() *lookups {
	ctx, cancel := context.WithCancel(context.Background())
	return &lookups{ctx: ctx, cancel: cancel, limiter: rate.NewLimiter(lookupsPerSecond, lookupBurst), byName: map[string]*lookup{}}
}

func (l *lookups) close() {
	l.mu.Lock()
	l.cancel()
	l.mu.Unlock()
	l.running.Wait()
}

// forget drops the result of a name's look-up.
func (l *lookups) forget(name string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.byName, name)
}

// join returns the name's look-up, and starts one if there is none.
func (l *lookups) join(name string, find func(context.Context, string) (Version, error)) (*lookup, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if known := l.byName[name]; known != nil && !known.expired() {
		return known, nil
	}
	if len(l.byName) >= maxLookups {
		maps.DeleteFunc(l.byName, func(_ string, old *lookup) bool { return old.expired() })
	}
	if l.ctx.Err() != nil || len(l.byName) >= maxLookups || !l.limiter.Allow() {
		return nil, apierror.Overloaded("too_many_lookups", "too many unknown model names are being looked up; try again shortly")
	}
	started := &lookup{done: make(chan struct{})}
	l.byName[name] = started
	l.running.Go(func() {
		defer close(started.done)
		started.version, started.err = find(l.ctx, name)
		l.mu.Lock()
		defer l.mu.Unlock()
		started.expires = time.Now().Add(rememberFor)
	})
	return started, nil
}
