package tokenizer

import (
	"fmt"
	gobuild "go/build"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf8"
	"unsafe"
)

// The benchmarks use the real tokenizers that "make test-parity" downloads and the natural text that
// "make bench-peers-tokenizers" does. Without them they fall back on Builtin and on stand-in text.
const toolsDir = "../../.tools"

// realTokenizer returns a function that parses a downloaded tokenizer, or nil if it is absent.
func realTokenizer(b *testing.B, name string) func() *Tokenizer {
	content, err := os.ReadFile(filepath.Join(toolsDir, "parity/tokenizers", name, "tokenizer.json"))
	if err != nil {
		return nil
	}
	return func() *Tokenizer {
		tok, err := Parse(content)
		if err != nil {
			b.Error(err)
			return Builtin()
		}
		return tok
	}
}

func eachTokenizer(b *testing.B, run func(*testing.B, *Tokenizer)) {
	b.Run("builtin", func(b *testing.B) { run(b, Builtin()) })
	for _, name := range []string{"qwen3", "llama3_1", "deepseek_v3", "gptoss", "gemma3"} {
		if load := realTokenizer(b, name); load != nil {
			b.Run(name, func(b *testing.B) { run(b, load()) })
		}
	}
}

const corpusBytes = 4 << 20

// corpus returns text of a kind, and a name that says whether it is a stand-in.
func corpus(b *testing.B, kind string) (name, text string) {
	if content, err := os.ReadFile(filepath.Join(toolsDir, "tokenizer-peers", kind+".txt")); err == nil {
		return kind, string(content[:corpusBytes])
	}
	var out strings.Builder
	if kind == "cjk" {
		zipf := rand.NewZipf(rand.New(rand.NewPCG(1, 1)), 1.1, 10, 3000)
		for i := 1; out.Len() < corpusBytes; i++ {
			if out.WriteRune(0x4E00 + rune(zipf.Uint64())); i%11 == 0 {
				out.WriteRune('，')
			}
		}
		return "cjk-random", out.String()
	}
	files, _ := filepath.Glob(filepath.Join(gobuild.Default.GOROOT, "src", "[d-z]*", "*.go"))
	for _, file := range files {
		content, _ := os.ReadFile(file) // the size is checked below
		for line := range strings.Lines(string(content)) {
			if comment, ok := strings.CutPrefix(strings.TrimLeft(line, "\t"), "// "); kind == "code" {
				out.WriteString(line)
			} else if ok {
				out.WriteString(comment)
			}
		}
	}
	if out.Len() < corpusBytes/4 {
		b.Fatal("Go's source is not installed")
	}
	return kind + "-from-go-source", out.String()[:min(out.Len(), corpusBytes)]
}

func documents(text string, size int) (docs []string) {
	for len(text) > size+utf8.UTFMax {
		end := size
		for !utf8.RuneStart(text[end]) {
			end++
		}
		docs, text = append(docs, text[:end]), text[end:]
	}
	return docs
}

// BenchmarkEncode measures text that no cache has seen: each pass over the corpus starts with a new word cache.
func BenchmarkEncode(b *testing.B) {
	const size = 32 << 10
	eachTokenizer(b, func(b *testing.B, tok *Tokenizer) {
		for _, kind := range []string{"english", "code", "cjk"} {
			name, text := corpus(b, kind)
			docs := documents(text, size)
			b.Run(name, func(b *testing.B) {
				b.SetBytes(size)
				b.ReportAllocs()
				var ids []uint32
				for i := 0; b.Loop(); i++ {
					if i%len(docs) == 0 {
						b.StopTimer()
						tok.words.Store(tok.words.Load().emptied())
						b.StartTimer()
					}
					ids = tok.Encode(ids[:0], docs[i%len(docs)], true)
				}
			})
		}
	})
}

// BenchmarkHostileText shows linear time: the speed is the same at both sizes.
func BenchmarkHostileText(b *testing.B) {
	rng := rand.New(rand.NewPCG(2, 2))
	tok := Builtin()
	if load := realTokenizer(b, "qwen3"); load != nil {
		tok = load()
	}
	for _, kind := range []struct{ name, parts string }{
		{"one-letter", "a"}, {"spaces", " "}, {"random-letters", "e,t,a,o,i,n,s,r"}, {"token-starts", "<|,<"}, {"marks", "\u0301,\u0323"},
	} {
		text := jumble(rng, strings.Split(kind.parts, ","), 1<<20)
		for _, size := range []int{64 << 10, 1 << 20} {
			b.Run(fmt.Sprintf("%s/%dKB", kind.name, size>>10), func(b *testing.B) {
				b.SetBytes(int64(size))
				var ids []uint32
				for b.Loop() {
					ids = tok.encodeChunk(ids[:0], text[:size], true)
				}
			})
		}
	}
}

// BenchmarkNextTurn adds a new message of 1 KB to about 100,000 tokens that the prefix cache has seen.
func BenchmarkNextTurn(b *testing.B) {
	_, text := corpus(b, "english")
	const history, message = 450 << 10, 1 << 10
	messages := documents(text[history:], message)
	prompt, cache := []byte(text[:history+message]), NewPrefixCache(Builtin(), 64<<20)
	cache.Encode(0, text[:history], true)
	b.SetBytes(history + message)
	b.ReportAllocs()
	for i := 0; b.Loop(); i++ {
		copy(prompt[history:], messages[i%len(messages)])
		cache.Encode(0, unsafe.String(&prompt[0], len(prompt)), true)
	}
}

// BenchmarkLongPrompt shows, with -cpu 1,2,4, what idle cores do for the latency of one prompt.
func BenchmarkLongPrompt(b *testing.B) {
	_, text := corpus(b, "english")
	b.SetBytes(1 << 20)
	var ids []uint32
	for b.Loop() {
		ids = Builtin().Encode(ids[:0], text[:1<<20], true)
	}
}
