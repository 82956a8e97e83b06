//go:build unix

package prompt

import (
	"bytes"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/go-json-experiment/json/jsontext"
	"golang.org/x/sys/unix"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/openai"
)

var commonWords = strings.Fields(`the of and to in is that it for with as was on be by this are from at or have an
	not which but they one you had all were their has there when can been would more if will so what about other
	into time some only these two may first then any like new people could state over such because "between" don't
	system number during without however important program question government different following information`)

func paragraphs(rng *rand.Rand, words int) string {
	var b strings.Builder
	for range words {
		b.WriteString(commonWords[rng.IntN(len(commonWords))])
		switch n := rng.IntN(100); {
		case n < 2:
			b.WriteString(".\n\n")
		case n < 10:
			b.WriteString(", ")
		default:
			b.WriteString(" ")
		}
	}
	return b.String()
}

// longChat returns a request of at least 100,000 tokens whose last message is only the marker.
func longChat(b *testing.B, e *Encoder, wordsPerMessage int, marker string) []byte {
	rng := rand.New(rand.NewPCG(1, 2))
	var messages []any
	for tokens := 0; tokens < 100_000 || len(messages)%2 == 1; {
		text := paragraphs(rng, wordsPerMessage)
		tokens += len(e.Tokenizer().Encode(nil, text, false))
		messages = append(messages, say([]string{"user", "assistant"}[len(messages)%2], text))
	}
	return []byte(toJSON(b, fields{"model": "m", "messages": append(messages, say("user", marker))}))
}

// BenchmarkNextTurn times a turn of a 100,000-token chat from body to block keys. The earlier turns have
// been seen, and the last message is new each time. "scans" is the cost in bare JSON scans of the same body.
// Both are CPU time.
func BenchmarkNextTurn(b *testing.B) {
	for _, name := range []string{BuiltinName, "qwen3", "llama3_1", "gemma3"} {
		b.Run(name, func(b *testing.B) {
			source := Source{Tokenizer: name}
			if name != BuiltinName {
				source.Tokenizer = filepath.Join(parityDir(b), "tokenizers", name)
			}
			e := load(b, source)
			b.Run("long_messages", func(b *testing.B) { benchmarkNextTurn(b, e, 400) })
			b.Run("short_messages", func(b *testing.B) { benchmarkNextTurn(b, e, 80) })
		})
	}
}

// cpuTime counts the garbage collector's work, and not the time that other processes take.
func cpuTime(b *testing.B) time.Duration {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now); err != nil {
		b.Fatal(err)
	}
	return time.Duration(now.Nano())
}

func benchmarkNextTurn(b *testing.B, e *Encoder, wordsPerMessage int) {
	marker := strings.Repeat("?", 400)
	body, scope := longChat(b, e, wordsPerMessage, marker), block.NewScope("m", "", "")
	newest := body[bytes.Index(body, []byte(marker)):][:len(marker)]
	rng := rand.New(rand.NewPCG(3, 4))
	var keys []block.Key
	route := func() {
		req, err := openai.Parse(openai.Chat, body)
		if err != nil {
			b.Fatal(err)
		}
		prompts, err := e.Encode(req, scope)
		if err != nil {
			b.Fatal(err)
		}
		keys = scope.AppendKeys(keys[:0], prompts[0].Tokens, 16)
	}
	route()
	scanner := jsontext.NewDecoder(bytes.NewBuffer(body))
	var routing, scanning time.Duration
	for b.Loop() {
		copy(newest, strings.NewReplacer("\n", " ", `"`, " ").Replace(paragraphs(rng, 150)))
		start := cpuTime(b)
		scanner.Reset(bytes.NewBuffer(body))
		if _, err := scanner.ReadValue(); err != nil {
			b.Fatal(err)
		}
		scanned := cpuTime(b)
		route()
		routing, scanning = routing+cpuTime(b)-scanned, scanning+scanned-start
	}
	b.ReportMetric(float64(routing)/float64(scanning), "scans")
	b.ReportMetric(float64(routing)/float64(b.N), "ns/op")
	b.ReportMetric(float64(len(body)), "body-bytes")
}

func BenchmarkEstimate(b *testing.B) {
	req := request(b, openai.Chat, string(longChat(b, Builtin(), 400, "?")))
	b.SetBytes(int64(len(req.Body)))
	for b.Loop() {
		Estimate(req)
	}
}
