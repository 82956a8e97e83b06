package router

import (
	"context"
	"errors"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/prompt"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const loadTimeout = 5 * time.Minute

// tokenizerHints lists where a worker's tokenizer may be found.
func tokenizerHints(info *worker.Info) []string {
	var hints []string
	if info.Tokenizer != "" {
		hints = append(hints, info.Tokenizer)
	}
	// The engine may have loaded a folder that only it can see, and be named after the hub's model.
	if strings.Count(info.Model, "/") == 1 && info.Model != info.Tokenizer {
		hints = append(hints, info.Model)
	}
	return hints
}

// loadEncoder tries the places in the background until one works, backing off between rounds.
func (r *Router) loadEncoder(m *model, places []string) {
	m.encoderPending.Store(true)
	r.tasks.Go(func() {
		for pause := 5 * time.Second; ; pause = min(2*pause, 10*time.Minute) {
			err := m.loadFrom(places)
			first := m.encoderPending.Swap(false)
			switch {
			case err == nil:
				r.log.Info("tokenizer loaded", zap.String("model", m.name))
				return
			case first && m.background.Err() == nil:
				r.log.Warn("no tokenizer yet, so the engine or the request's bytes stand in; name one with --tokenizer",
					zap.String("model", m.name), zap.Error(err))
			}
			select {
			case <-m.background.Done():
				return
			case <-time.After(pause):
			}
		}
	})
}

func (m *model) loadFrom(places []string) error {
	ctx, cancel := context.WithTimeout(m.background, loadTimeout)
	defer cancel()
	var failures []error
	for _, place := range places {
		source := m.config.Source
		source.Tokenizer = place
		encoder, err := prompt.Load(ctx, source)
		if err == nil {
			m.encoder.Store(encoder)
			return nil
		}
		failures = append(failures, err)
	}
	return errors.Join(failures...)
}
