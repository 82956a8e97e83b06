package tokenizer

import (
	"slices"
	"strings"
	"testing"
)

// FuzzEncode checks, for any bytes, that no pipeline panics, that every allowed cut keeps the ids, that
// the fast scan agrees with the plain one, and that a byte-level pipeline loses nothing.
func FuzzEncode(f *testing.F) {
	for i, text := range append(golden().Texts, "a\xff \xe4\xb8中\xcc") {
		f.Add(text, uint8(i))
	}
	f.Fuzz(func(t *testing.T, text string, choice uint8) {
		p := golden().Pipelines[int(choice)%len(golden().Pipelines)]
		checkEveryCut(t, p.Name, p.tokenizer, text)
		if s, b := p.tokenizer.scanner, padded([]byte(text)); s != nil && !slices.Equal(scannerEnds(s, b), plainEnds(s, b)) {
			t.Errorf("%s: the scans differ", p.Name)
		}
		if got := Builtin().Decode(Builtin().Encode(nil, text, false)); got != strings.ToValidUTF8(text, "\uFFFD") {
			t.Errorf("came back as %q", got)
		}
	})
}

// FuzzParse checks that a file is either refused or usable.
func FuzzParse(f *testing.F) {
	small := object{"model": object{"vocab": object{"a": 0, "b": 1, "ab": 2, "▁": 3, "<unk>": 4}, "merges": []string{"a b"}}}
	for _, p := range golden().Pipelines[:14] {
		overrides := object{"model": small["model"]}
		for part, value := range p.Overrides {
			if part != "model" {
				overrides[part] = value
			}
		}
		f.Add(restyle(golden().Bases[p.Base], overrides))
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		if tok, err := Parse(content); err == nil {
			const text = "<s> ab a,b 12 中\n\n</s>b"
			tok.Decode(tok.Encode(nil, text, true))
			checkEveryCut(t, "fuzzed", tok, text)
		}
	})
}
