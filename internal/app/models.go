package app

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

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
		if err := checkLocalFiles(*source); err != nil {
			return nil, err
		}
	}
	return models, nil
}

// checkLocalFiles refuses at start what no retry could mend. Only a hub download is left to the background.
func checkLocalFiles(source prompt.Source) error {
	if source.ChatTemplate != "" {
		if _, err := os.Stat(source.ChatTemplate); err != nil {
			return flagError("chat-template", err)
		}
	}
	_, missing := os.Stat(source.Tokenizer)
	looksLikePath := filepath.IsAbs(source.Tokenizer) || strings.HasPrefix(source.Tokenizer, ".") || strings.Count(source.Tokenizer, "/") > 1
	if missing != nil && (!looksLikePath || strings.Contains(source.Tokenizer, "@")) {
		return nil
	}
	_, err := prompt.Load(context.Background(), source)
	return flagError("tokenizer", err)
}
