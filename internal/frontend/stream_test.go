package frontend

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
)

const (
	tokenEvent = `data: {"id":"chatcmpl-8f2","object":"chat.completion.chunk","created":1798000000,"model":"a-1","choices":[{"index":0,"delta":{"content":" né 😀"},"logprobs":null,"finish_reason":null}]}` + "\n\n"
	usageEvent = `data: {"model":"a-1","choices":[],"usage":{"prompt_tokens":40,"completion_tokens":2,"prompt_tokens_details":{"cached_tokens":32}}}` + "\n\n"
	doneEvent  = "data: [DONE]\n\n"
)

func editingStream() *stream {
	return &stream{endpoint: openai.Chat, addedUsage: true, engineName: []byte(`"a-1"`), publicName: []byte(`"a"`)}
}

func relayed(s *stream, source io.Reader) string {
	var events openai.EventReader
	events.Reset(source, nil)
	var out []byte
	for events.Fill() == nil {
		for event := events.Next(); event != nil; event = events.Next() {
			out = s.appendEvent(out, event)
		}
	}
	return string(out)
}

func TestEverySplitOfAStreamGivesTheSameOutputAndUsage(t *testing.T) {
	huge := strings.Replace(tokenEvent, "né", strings.Repeat("x", 1<<20), 1)
	for _, newline := range []string{"\n", "\r\n"} {
		for _, tokens := range []string{tokenEvent + ": ping\n\n" + tokenEvent, tokenEvent + huge} {
			in := strings.ReplaceAll(tokens+usageEvent+doneEvent, "\n", newline)
			want := strings.ReplaceAll(strings.ReplaceAll(tokens, `"a-1"`, `"a"`)+doneEvent, "\n", newline)
			for split := 0; split <= len(in); split++ {
				// Within the huge event, every offset is like its neighbours.
				if len(in) > 1<<20 && split%(1<<19) != 0 && (split < len(in)-len(usageEvent+doneEvent)-8 || split > len(in)-len(usageEvent+doneEvent)) {
					continue
				}
				s := editingStream()
				got := relayed(s, io.MultiReader(strings.NewReader(in[:split]), strings.NewReader(in[split:])))
				if wantUsage := (openai.Usage{Prompt: 40, Cached: 32, Output: 2, HasPrompt: true, HasCached: true}); got != want || s.usage != wantUsage || !s.ended {
					t.Fatalf("split at %d: usage %+v, ended %v, output %.400q", split, s.usage, s.ended, got)
				}
			}
		}
	}
}

func TestUsageThatSharesAChunkWithTokensIsCutOutOfIt(t *testing.T) {
	in := `data: {"choices":[{"text":"a"}],"usage":{"prompt_tokens":1},"id":"x"}` + "\n\n"
	if got, want := relayed(editingStream(), strings.NewReader(in)), `data: {"choices":[{"text":"a"}],"id":"x"}`+"\n\n"; got != want {
		t.Errorf("got %q", got)
	}
}

func TestAnEventWithAnErrorAlsoGetsThePublicModel(t *testing.T) {
	s := editingStream()
	s.appendError = func(out, event []byte) []byte { return append(out, bytes.ToUpper(event)...) }
	if got, want := relayed(s, strings.NewReader(`data: {"model":"a-1","error":{}}`+"\n\n")), `DATA: {"MODEL":"A","ERROR":{}}`+"\n\n"; got != want {
		t.Errorf("got %q", got)
	}
}

// tokenSource gives one event for each read, as a worker that is decoding does.
type tokenSource struct{ left int }

func (s *tokenSource) Read(p []byte) (int, error) {
	if s.left--; s.left < 0 {
		return 0, io.EOF
	}
	return copy(p, tokenEvent), nil
}

type countingWriter struct{ bytes, flushes int }

func (*countingWriter) Header() http.Header              { return nil }
func (*countingWriter) WriteHeader(int)                  {}
func (*countingWriter) SetWriteDeadline(time.Time) error { return nil }
func (w *countingWriter) Flush()                         { w.flushes++ }
func (w *countingWriter) Write(p []byte) (int, error)    { w.bytes += len(p); return len(p), nil }

// relayEvents runs the relay's whole loop over a stream that is already under way.
func relayEvents(count int) *countingWriter {
	writer := &countingWriter{}
	x := &exchange{
		server: New(Config{Limits: Limits{StreamIdle: time.Hour, SlowClient: time.Hour}}),
		writer: writer, controller: http.NewResponseController(writer), client: &http.Request{ProtoMajor: 1}, committed: true,
	}
	x.record.FirstToken = 1
	a := &attempt{exchange: x, ctx: context.Background(), watchdog: time.AfterFunc(time.Hour, func() {})}
	defer a.watchdog.Stop()
	_ = a.pump(editingStream(), &http.Response{Body: io.NopCloser(&tokenSource{count})})
	return writer
}

func TestRelayingAnEventAllocatesNothing(t *testing.T) {
	const events = 5000
	var writer *countingWriter
	allocations := testing.AllocsPerRun(3, func() { writer = relayEvents(events) })
	if want := events * len(bytes.Replace([]byte(tokenEvent), []byte("a-1"), []byte("a"), 1)); writer.flushes != events || writer.bytes != want {
		t.Fatalf("%d flushes and %d bytes, want %d and %d", writer.flushes, writer.bytes, events, want)
	}
	if allocations > 30 {
		t.Errorf("a stream of %d events allocates %v times, which is more than setting it up takes", events, allocations)
	}
}

func BenchmarkRelayOneStreamEvent(b *testing.B) {
	b.ReportAllocs()
	relayEvents(b.N)
}
