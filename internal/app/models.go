package app

import (
	"bytes"
	"cmp"
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/prompt"
	"github.com/kvrouter/kvrouter/internal/router"
)

// modelConfigs adds the flags' model to the file's. Flags win, and without --model stand for any model that names no tokenizer.
func (o *ServeOptions) modelConfigs() ([]router.ModelConfig, error) {
	models := slices.Clone(o.Models)
	named := slices.IndexFunc(models, func(m router.ModelConfig) bool { return m.Name == o.Model || slices.Contains(m.Aliases, o.Model) })
	if named < 0 {
		named, models = len(models), append(models, router.ModelConfig{Name: o.Model})
	}
	source := &models[named].Source
	source.Tokenizer, source.ChatTemplate = cmp.Or(o.Tokenizer, source.Tokenizer), cmp.Or(o.ChatTemplate, source.ChatTemplate)
	for i := range models {
		source := &models[i].Source
		if o.Model == "" && source.Tokenizer == "" {
			source.Tokenizer, source.ChatTemplate = o.Tokenizer, cmp.Or(source.ChatTemplate, o.ChatTemplate)
		}
		if err := loadLocalFiles(source); err != nil {
			return nil, err
		}
	}
	return models, nil
}

// loadLocalFiles makes a bad local file stop the start. Only a hub download is left to the background.
func loadLocalFiles(source *prompt.Source) error {
	if source.ChatTemplate != "" {
		if _, err := os.Stat(source.ChatTemplate); err != nil {
			return flagError("chat-template", err)
		}
	}
	if _, err := os.Stat(source.Tokenizer); err != nil && mayBeHubID(source.Tokenizer) {
		return nil
	}
	return flagError("tokenizer", source.Preload(context.Background()))
}

// warnOfEmptyTemplates does not stop the start, because every request can still be served.
func warnOfEmptyTemplates(models []router.ModelConfig, log *zap.Logger) {
	for _, m := range models {
		if text, err := access.ReadText(m.Source.ChatTemplate); err == nil && len(bytes.TrimSpace(text)) == 0 {
			log.Warn("the chat template is empty, so chats cannot be tokenized; leave it out to use the model's own", zap.String("file", m.Source.ChatTemplate))
		}
	}
}

// mayBeHubID reports whether a name has the form [OWNER/]MODEL, or ends in @REVISION.
func mayBeHubID(name string) bool {
	return strings.Contains(name, "@") || !filepath.IsAbs(name) && !strings.HasPrefix(name, ".") && strings.Count(name, "/") <= 1
}
