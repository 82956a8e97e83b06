package tokens

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/prompt"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	loadTimeout      = 5 * time.Minute
	maxPlaces        = 16
	maxTemplateBytes = 1 << 20
	// The pause between two loads for one worker doubles from the first of these to the second.
	restartPause, maxLoadPause = time.Second, 10 * time.Minute
	concurrentSettingsCalls    = 32
)

// Loading is true while some worker's files have yet to be looked for.
func (t *Tokenizer) Loading() bool { return t.untried.Load() > 0 }

// markTried needs t.mu.
func (t *Tokenizer) markTried(w *Worker) {
	if !w.tried {
		w.tried = true
		t.untried.Add(-1)
	}
}

// schedule has a worker's files read once its pause is over. It needs t.mu.
func (t *Tokenizer) schedule(w *Worker) {
	if w.group == nil {
		return
	}
	t.due[w] = w.loadedAt.Add(w.pause)
	t.wakeLoader()
}

func (t *Tokenizer) wakeLoader() {
	select {
	case t.wake <- struct{}{}:
	default:
	}
}

// A load is the reading of one worker's files.
type load struct {
	worker   *Worker
	info     worker.Info
	settings engine.RenderSettings
	first    bool // for this run of the engine
	unasked  bool // the worker did not answer for its settings
}

// keepLoading does all of a model's loads, one after another, so that workers that join together share theirs.
func (t *Tokenizer) keepLoading() {
	if t.config.Source.Tokenizer != "" { // a download need not wait for the first worker
		if encoder, err := t.loadSource(t.config.Source); err == nil {
			t.adopt(encoder)
		} else {
			t.warnOfNoTokenizer(err)
		}
		t.untried.Add(-1)
	}
	for {
		t.takeSource()
		loads, wait := t.takeDue()
		if len(loads) > 0 {
			t.loadAll(loads)
			continue
		}
		select {
		case <-t.ctx.Done():
			return
		case <-t.wake:
		case <-time.After(wait):
		}
	}
}

// SetSource replaces what the operator has configured. Files that it names are read again, even under the same names.
func (t *Tokenizer) SetSource(source prompt.Source) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.next = &source
	t.wakeLoader()
}

func (t *Tokenizer) takeSource() {
	t.mu.Lock()
	next := t.next
	t.next = nil
	t.mu.Unlock()
	if next == nil || isBlank(*next) && isBlank(t.config.Source) {
		return
	}
	if next.Tokenizer != "" {
		encoder, err := t.loadSource(*next)
		if err != nil {
			t.config.Log.Error("the configured tokenizer cannot be loaded, so the one in use stays", zap.Error(err))
			return
		}
		t.adopt(encoder)
	}
	t.config.Source, t.places = *next, nil
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, g := range t.groups {
		for w := range g.workers {
			w.loaded, w.pause = false, 0
			t.schedule(w)
		}
	}
}

func isBlank(source prompt.Source) bool {
	return source.Tokenizer == "" && source.ChatTemplate == "" && len(source.Variables) == 0
}

// takeDue returns the loads whose time has come, and how long it is to the next.
func (t *Tokenizer) takeDue() (loads []*load, wait time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now, wait := time.Now(), maxLoadPause
	for w, at := range t.due {
		if at.After(now) || t.ctx.Err() != nil {
			wait = min(wait, at.Sub(now))
			continue
		}
		delete(t.due, w)
		w.loadedAt, w.pause = now, min(max(2*w.pause, restartPause), maxLoadPause)
		loads = append(loads, &load{worker: w, info: w.info, first: !w.loaded})
		w.loaded = true
	}
	return loads, wait
}

func (t *Tokenizer) loadAll(loads []*load) {
	var asking errgroup.Group
	asking.SetLimit(concurrentSettingsCalls)
	ctx, cancel := context.WithTimeout(t.ctx, t.config.RenderTimeout)
	defer cancel()
	for _, l := range loads {
		if reader, ok := l.worker.dialect.(engine.SettingsReader); ok {
			asking.Go(func() (err error) {
				l.settings, err = reader.RenderSettings(ctx, &engine.Client{URL: l.info.URL, HTTP: t.config.HTTP})
				l.unasked = err != nil
				return nil
			})
		}
		t.notePlaces(t.ownPlaces(&l.info))
	}
	_ = asking.Wait() // each load keeps its own outcome
	outcomes := map[sourceKey]outcome{}
	for _, l := range loads {
		t.finish(l, t.loadFor(l, outcomes))
	}
}

// ownPlaces lists where a worker's tokenizer may be.
func (t *Tokenizer) ownPlaces(info *worker.Info) (places []string) {
	if t.config.Source.Tokenizer != "" {
		return []string{t.config.Source.Tokenizer}
	}
	if info.Tokenizer != "" {
		places = append(places, info.Tokenizer)
	}
	// The engine may have loaded a folder that only it can see, and be named after the hub's model.
	if strings.Count(info.Model, "/") == 1 {
		places = append(places, info.Model)
	}
	return places
}

// notePlaces keeps the latest places, for workers whose own cannot be reached from here.
func (t *Tokenizer) notePlaces(places []string) {
	for _, place := range places {
		if !slices.Contains(t.places, place) {
			t.places = append(t.places[max(0, len(t.places)+1-maxPlaces):], place)
		}
	}
}

type sourceKey struct {
	place, engine string
	settings      engine.RenderSettings
}

type outcome struct {
	encoder *prompt.Encoder
	err     error
}

// loadFor tries the worker's own places, and then the other workers'.
func (t *Tokenizer) loadFor(l *load, outcomes map[sourceKey]outcome) outcome {
	var failures []error
	places := t.ownPlaces(&l.info)
	for i, place := range append(places, t.places...) {
		if slices.Contains(places[:min(i, len(places))], place) {
			continue
		}
		key := sourceKey{place, l.info.Engine, l.settings}
		o, tried := outcomes[key]
		if !tried {
			o.encoder, o.err = t.loadSource(t.sourceFor(key))
			outcomes[key] = o
		}
		if o.err == nil {
			return o
		}
		failures = append(failures, o.err)
	}
	return outcome{err: errors.Join(failures...)}
}

// sourceFor lays what the operator has configured over what the worker says.
func (t *Tokenizer) sourceFor(key sourceKey) prompt.Source {
	source := prompt.Source{
		Tokenizer: key.place, ChatTemplate: t.config.Source.ChatTemplate, Variables: t.config.Source.Variables,
		Engine: key.engine, TemplateText: key.settings.TemplateText, ParsesReasoning: key.settings.ParsesReasoning,
	}
	if isTemplateFile(key.settings.TemplateFile) {
		source.TemplateFile = key.settings.TemplateFile
	}
	if len(source.Variables) == 0 && json.Valid([]byte(key.settings.Variables)) {
		source.Variables = []byte(key.settings.Variables)
	}
	return source
}

// isTemplateFile is false of a relative path, which would mean another file here than on the worker.
func isTemplateFile(path string) bool {
	if !filepath.IsAbs(path) {
		return false
	}
	file, err := os.Stat(path)
	return err == nil && file.Mode().IsRegular() && file.Size() <= maxTemplateBytes
}

func (t *Tokenizer) loadSource(source prompt.Source) (*prompt.Encoder, error) {
	ctx, cancel := context.WithTimeout(t.ctx, loadTimeout)
	defer cancel()
	encoder, err := prompt.Load(ctx, source)
	if err == nil {
		encoder.CapCache(int(t.config.Limit.bytes))
	}
	return encoder, err
}

// finish gives the worker its encoder, or has the load tried again.
func (t *Tokenizer) finish(l *load, o outcome) {
	if o.encoder != nil {
		t.adopt(o.encoder)
	} else if o.err != nil {
		t.warnOfNoTokenizer(o.err)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	w := l.worker
	if !l.first && w.isConfirmed() {
		return
	}
	// Without its settings, a worker that has been loaded before is better off as it is.
	if o.encoder != nil && w.group != nil && (!l.unasked || !w.tried) {
		t.place(w, o.encoder)
		if w.differs {
			t.regroup()
		}
	}
	if o.err != nil || l.unasked {
		w.loaded = w.loaded && !l.first
		t.schedule(w)
	}
	t.markTried(w)
}

// adopt makes an encoder the one for workers that have none of their own.
func (t *Tokenizer) adopt(encoder *prompt.Encoder) {
	t.mu.Lock()
	known := sameEncoder(t.latest, encoder) || slices.ContainsFunc(t.groups, func(g *group) bool { return sameEncoder(g.encoder, encoder) })
	t.latest = encoder
	t.stale.Store(true)
	for _, g := range slices.Clone(t.groups) {
		if g.encoder == nil {
			for w := range maps.Clone(g.workers) {
				t.place(w, encoder)
			}
		}
	}
	t.mu.Unlock()
	if !known {
		t.config.Log.Info("tokenizer loaded")
	}
}

func (t *Tokenizer) warnOfNoTokenizer(err error) {
	if t.latest == nil && !t.warned && t.ctx.Err() == nil { // only this goroutine writes latest
		t.warned = true
		t.config.Log.Warn("no tokenizer yet, so the engine or the request's bytes stand in; name one with --tokenizer", zap.Error(err))
	}
}
