// Package parity compares our tokenizer and hub client with Hugging Face's own libraries. Its tests
// need the folder that "make test-parity" prepares and names in KVROUTER_PARITY_DIR, and skip without.
package parity

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/kvrouter/kvrouter/internal/hub"
	"github.com/kvrouter/kvrouter/internal/tokenizer"
)

func parityDir(t *testing.T) string {
	dir := os.Getenv("KVROUTER_PARITY_DIR")
	if dir == "" {
		t.Skip("run by make test-parity")
	}
	return dir
}

func read(t *testing.T, path ...string) []byte {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(path...))
	if err != nil {
		t.Fatal(err)
	}
	return content
}

func TestTokenizerMatchesHuggingFace(t *testing.T) {
	dir := filepath.Join(parityDir(t), "cases")
	families, err := os.ReadDir(dir)
	if len(families) == 0 {
		t.Fatalf("no cases in %s: %v", dir, err)
	}
	for _, family := range families {
		t.Run(family.Name(), func(t *testing.T) {
			t.Parallel()
			tok, err := tokenizer.Parse(read(t, dir, family.Name(), "tokenizer.json"))
			if err != nil {
				t.Fatal(err)
			}
			checkCases(t, tok, read(t, dir, family.Name(), "cases.jsonl"))
		})
	}
}

func checkCases(t *testing.T, tok *tokenizer.Tokenizer, lines []byte) {
	cache := tokenizer.NewPrefixCache(tok, 1<<20)
	count, failures := 0, 0
	for line := range bytes.Lines(lines) {
		var c struct {
			Text    string
			Special bool
			IDs     []uint32
			Decoded *string
		}
		if err := json.Unmarshal(line, &c); err != nil {
			t.Fatal(err)
		}
		count++
		plain, cached := tok.Encode(nil, c.Text, c.Special), cache.Encode(0, c.Text, c.Special)
		switch {
		case !slices.Equal(plain, c.IDs):
			reportDifference(t, tok, "Encode", c.Text, plain, c.IDs)
		case !slices.Equal(cached, c.IDs):
			reportDifference(t, tok, "the prefix cache", c.Text, cached, c.IDs)
		case c.Decoded != nil && tok.Decode(c.IDs) != *c.Decoded:
			t.Errorf("Decode gives %+.200q, want %+.200q", tok.Decode(c.IDs), *c.Decoded)
		default:
			continue
		}
		if failures++; failures == 3 {
			t.FailNow()
		}
	}
	if count == 0 {
		t.Fatal("no texts")
	}
	t.Logf("%d of %d texts match", count-failures, count)
}

func reportDifference(t *testing.T, tok *tokenizer.Tokenizer, by, text string, got, want []uint32) {
	i := 0
	for i < len(got) && i < len(want) && got[i] == want[i] {
		i++
	}
	near := func(ids []uint32) []uint32 { return ids[max(0, i-2):min(len(ids), i+4)] }
	t.Errorf("%s differs at token %d of %+.100q:\n got %v %+q\nwant %v %+q",
		by, i, text, near(got), tok.Decode(near(got)), near(want), tok.Decode(near(want)))
}

func TestHubClientReadsHuggingFacesCacheOffline(t *testing.T) {
	dir := parityDir(t)
	t.Setenv("HF_HUB_CACHE", filepath.Join(dir, "hub"))
	t.Setenv("HF_HUB_OFFLINE", "1")
	path, err := hub.FromEnv().Download(t.Context(), "openai-community/gpt2", "", "tokenizer.json")
	if err != nil {
		t.Fatal(err)
	}
	if !bytes.Equal(read(t, path), read(t, dir, "tokenizers", "gpt2", "tokenizer.json")) {
		t.Errorf("%s is not the file that huggingface_hub downloaded", path)
	}
}
