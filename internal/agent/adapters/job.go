package adapters

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	maxFetches    = 4
	unloadTimeout = 30 * time.Second
	roomTimeout   = 30 * time.Second
	freeRetries   = 3 // later ones are paced, so that steady traffic does not fetch a broken adapter without pause
	retryPause    = 2 * time.Second
)

// start runs work as the entry's job, then finish with the lock held.
func (l *Loader) start(e *entry, failure string, timeout time.Duration, work func(context.Context) error, finish func(error) error) {
	if l.ctx.Err() != nil {
		return
	}
	running := &job{done: make(chan struct{})}
	e.job = running
	l.jobs.Go(func() {
		defer close(running.done)
		ctx, cancel := context.WithTimeout(l.ctx, timeout)
		defer cancel()
		err := work(ctx)
		if err != nil && l.ctx.Err() == nil {
			l.config.Log.Warn(failure, zap.String("adapter", e.name), zap.Error(err))
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		e.job = nil
		running.err = finish(err)
		if running.err == nil {
			running.adapter = e.adapter()
		}
	})
}

// startLoad leaves a ready adapter on offer while it is checked.
func (l *Loader) startLoad(e *entry) {
	if e.phase != ready {
		l.enter(e, loading)
	}
	v, paced, wasInEngine := e.version, e.failures >= freeRetries, e.inEngine
	l.start(e, "an adapter failed to load", l.config.Timeout, func(ctx context.Context) error {
		if paced {
			sleep(ctx, retryPause)
		}
		err := l.load(ctx, e, v)
		switch {
		case err != nil && l.ctx.Err() != nil:
			return errStopping
		case err != nil && ctx.Err() != nil:
			return apierror.New(apierror.UpstreamTimeout, "adapter_load_timeout", "adapter %q was not loaded within %s: %v", v.Name, l.config.Timeout, err)
		}
		return err
	}, func(err error) error {
		e.needsRoom = false
		if err == nil {
			e.failures, e.err, e.restore = 0, nil, false
			l.enter(e, ready)
			return nil
		}
		e.failures++
		e.err = refusal(v.Name, err)
		e.inEngine = e.inEngine && wasInEngine
		if !e.inEngine {
			e.hold(nil)
		}
		l.enter(e, failed)
		return e.err
	})
}

// load fetches before it makes room in the engine, so that a broken adapter evicts none.
func (l *Loader) load(ctx context.Context, e *entry, v lora.Version) error {
	select {
	case <-l.known:
	case <-ctx.Done():
		return errors.New("the engine has not answered yet")
	}
	if err := l.check(l.engine(), v); err != nil {
		return err
	}
	lease, err := l.fetch(ctx, e, v)
	if err != nil {
		return err
	}
	l.mu.Lock()
	e.hold(lease)
	l.mu.Unlock()
	if !l.waitForRoom(ctx, e, func() bool { return l.claimSlot(e) }) {
		return noRoom("all %d adapters that the worker may hold are in use", l.config.MaxLoaded)
	}
	adapter := worker.Adapter{EngineName: e.name, Digest: v.Digest, Path: lease.Path, State: worker.AdapterLoading}
	for {
		asked := l.engine()
		if err := l.check(asked, v); err != nil {
			return err
		}
		err := asked.host.LoadAdapter(ctx, asked.client, adapter)
		// What a process said before it was replaced counts for nothing.
		if l.engine().restarts == asked.restarts || ctx.Err() != nil {
			return err
		}
	}
}

func (l *Loader) engine() target {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.target
}

func (l *Loader) check(t target, v lora.Version) error {
	if t.host == nil {
		return apierror.New(apierror.BadInput, "adapters_unsupported", "worker %s cannot load adapters", t.info.ID)
	}
	if l.config.SkipBaseCheck {
		return nil
	}
	return v.CheckBase(t.info)
}

func (l *Loader) fetch(ctx context.Context, e *entry, v lora.Version) (lease *lora.Lease, err error) {
	fits := l.waitForRoom(ctx, e, func() bool {
		select {
		case l.fetches <- struct{}{}:
			lease, err = l.config.Store.Acquire(ctx, v)
			<-l.fetches
		case <-ctx.Done():
			err = ctx.Err()
		}
		return !errors.Is(err, lora.ErrStoreFull)
	})
	if !fits {
		return nil, noRoom("%v", err)
	}
	return lease, err
}

// waitForRoom repeats try until it succeeds, and meanwhile has sweep retire an idle adapter.
func (l *Loader) waitForRoom(ctx context.Context, e *entry, try func() bool) bool {
	for deadline := time.Now().Add(roomTimeout); ; {
		fits := try()
		l.mu.Lock()
		e.needsRoom = !fits
		l.mu.Unlock()
		if fits || time.Now().After(deadline) || !sleep(ctx, sweepEvery/4) {
			return fits
		}
	}
}

func (l *Loader) claimSlot(e *entry) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	taken := 0
	for _, other := range l.entries {
		if other.inEngine {
			taken++
		}
	}
	e.inEngine = e.inEngine || taken < l.config.MaxLoaded
	return e.inEngine
}

func noRoom(format string, args ...any) error {
	full := apierror.New(apierror.Unavailable, "no_room_for_adapter", format, args...)
	full.RetryAfter = time.Second
	return full
}

func (l *Loader) startUnload(e *entry) {
	l.enter(e, unloading)
	t, adapter := l.target, e.adapter()
	l.start(e, "an adapter failed to unload", unloadTimeout, func(ctx context.Context) error {
		if t.host == nil {
			return nil
		}
		return t.host.UnloadAdapter(ctx, t.client, adapter)
	}, func(err error) error {
		if err == nil {
			l.forget(e)
			return nil
		}
		l.enter(e, stray)
		return err
	})
}

func sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-time.After(duration):
		return true
	case <-ctx.Done():
		return false
	}
}
