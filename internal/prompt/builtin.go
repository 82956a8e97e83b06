package prompt

import (
	"context"
	_ "embed"
	"os"
	"path/filepath"

	"github.com/kvrouter/kvrouter/internal/tokenizer"
)

// BuiltinName is the Source.Tokenizer of the built-in tokenizer and its ChatML template.
const BuiltinName = "builtin"

//go:embed builtin.jinja
var builtinTemplate []byte

const builtinConfig = `{
  "tokenizer_class": "PreTrainedTokenizerFast",
  "eos_token": "<|im_end|>",
  "pad_token": "<|endoftext|>"
}
`

func builtinFiles() map[string][]byte {
	return map[string][]byte{"tokenizer_config.json": []byte(builtinConfig), "chat_template.jinja": builtinTemplate}
}

// Builtin returns a new Encoder that needs no download and belongs to no real model.
func Builtin() *Encoder {
	e, err := Load(context.Background(), Source{Tokenizer: BuiltinName})
	if err != nil {
		panic(err) // it reads only what is compiled in
	}
	return e
}

// WriteBuiltin writes the built-in tokenizer and template as a model's folder, which it creates.
func WriteBuiltin(dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	files := builtinFiles()
	files["tokenizer.json"] = tokenizer.BuiltinJSON()
	for name, data := range files {
		if err := os.WriteFile(filepath.Join(dir, name), data, 0o644); err != nil {
			return err
		}
	}
	return nil
}
