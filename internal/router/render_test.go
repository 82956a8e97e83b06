package router

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// renderingBench has one vLLM worker without render routes, and no tokenizer. tokenize answers its /tokenize.
func renderingBench(t *testing.T, tokenize func(w http.ResponseWriter, prompt string)) *bench {
	mux := http.NewServeMux()
	mux.HandleFunc("/tokenize", func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		prompt, _ := openai.String(openai.Member(body, "prompt"))
		tokenize(w, prompt)
	})
	engine := httptest.NewServer(mux)
	t.Cleanup(engine.Close)
	b := newBench(t, scheduler.Config{})
	b.url, b.renderTimeout = engine.URL, time.Minute
	b.join("a", worker.Exact)
	return b
}

func (b *bench) tokenSourceOf(prompt string) TokenSource {
	b.t.Helper()
	body, err := openai.Parse(openai.Completions, []byte(`{"prompt":`+prompt+`}`))
	if err != nil {
		b.t.Fatal(err)
	}
	decision, err := b.Query(b.t.Context(), Request{Body: body})
	if err != nil {
		b.t.Fatal(err)
	}
	b.awaitTrial()
	return decision.TokenSource
}

func (b *bench) awaitTrial() {
	for b.member("a").model.onTrial.Load() {
		runtime.Gosched()
	}
}

func TestAPromptThatCannotBeRenderedChangesNothingForOthers(t *testing.T) {
	b := renderingBench(t, func(w http.ResponseWriter, prompt string) {
		if status, err := strconv.Atoi(prompt); err == nil {
			w.WriteHeader(status)
		} else if prompt == "crash" {
			panic(http.ErrAbortHandler)
		}
		fmt.Fprint(w, `{"tokens":[1]}`)
	})
	before := b.state()
	for _, prompt := range []string{`null`, `{}`, `[` + strings.Repeat(`"a",`, 100) + `"a"]`, `"400"`, `"404"`, `"500"`, `"crash"`} {
		if own, next := b.tokenSourceOf(prompt), b.tokenSourceOf(`"fine"`); own != FromBytes || next != FromEngine {
			t.Fatalf("the tokens of %.20s come from %s, and the next prompt's from %s", prompt, own, next)
		}
	}
	if after := b.state(); after != before {
		t.Errorf("the state changed:\n%s", firstDifference(before, after))
	}
}

func TestAnEngineThatRendersNothingIsLeftAloneForAWhile(t *testing.T) {
	var calls atomic.Int64
	b := renderingBench(t, func(w http.ResponseWriter, _ string) {
		calls.Add(1)
		w.WriteHeader(http.StatusInternalServerError)
	})
	for round := range int64(2) {
		for range 5 {
			b.tokenSourceOf(`"fine"`)
		}
		if got, want := calls.Load(), 2*(round+1); got != want {
			t.Fatalf("the engine was asked %d times, want %d: in each round a prompt and the trial", got, want)
		}
		b.pass(renderBackoff, time.Second)
	}
}

func TestTheTrialNeitherDelaysItsCallerNorEndsWithIt(t *testing.T) {
	callerGone := make(chan struct{})
	b := renderingBench(t, func(w http.ResponseWriter, prompt string) {
		if prompt != "fine" {
			<-callerGone
		}
		w.WriteHeader(http.StatusInternalServerError)
	})
	ctx, leave := context.WithTimeout(t.Context(), 20*time.Second)
	body, _ := openai.Parse(openai.Completions, []byte(`{"prompt":"fine"}`))
	if _, err := b.Query(ctx, Request{Body: body}); err != nil || ctx.Err() != nil {
		t.Errorf("the query waited for the trial: %v, %v", err, ctx.Err())
	}
	leave()
	close(callerGone)
	if b.awaitTrial(); b.member("a").model.mayRender(b.now()) {
		t.Error("the engine is still asked to render")
	}
}
