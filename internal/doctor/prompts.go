package doctor

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	plainBody = `{"model":%s,"prompt":%s,"max_tokens":1}`
	// The first token may come from the prefill worker, and must not end the request.
	transferBody = `{"model":%s,"prompt":%s,"max_tokens":2,"ignore_eos":true}`
	// With tool_choice "none" the tools are rendered, and the engine needs no parser for calls.
	chatBody = `{"model":%s,"messages":[{"role":"user","content":%s}],"max_tokens":1,"tool_choice":"none","tools":[{"type":"function",` +
		`"function":{"name":"look_up","description":"Finds a note.","parameters":{"type":"object",` +
		`"properties":{"title":{"type":"string","description":"The note's title."}},"required":["title"]}}}]}`
)

// newProbes makes prompts that no worker has seen. The salted one repeats the chat, since every engine takes
// a salt there, and the adapter's repeats the plain one, so that reuse across scopes shows.
func (x *examination) newProbes() (unscoped, scoped []*probe) {
	text, chatText := freshText(x.probeWords()), freshText(x.probeWords())
	newProbe := func(name string, endpoint openai.Endpoint, body, model, text string) *probe {
		return &probe{
			Probe: &pb.Probe{Name: name, Tokens: skipped, Events: skipped, Reuse: skipped}, model: model, endpoint: endpoint,
			body: fmt.Appendf(nil, body, openai.Quote(model), openai.Quote(text)),
		}
	}
	plain := newProbe("plain", openai.Completions, plainBody, x.state.Model, text)
	chat := newProbe("chat_with_tools", openai.Chat, chatBody, x.state.Model, chatText)
	salted := newProbe("salted", openai.Chat, chatBody, x.state.Model, chatText)
	adapter := newProbe("adapter", openai.Completions, plainBody, x.anAdapter(), text)
	plain.essential, salted.salt, salted.twin = true, rand.Text(), chat
	salted.scope, adapter.scope = "cache salt", "adapter"
	if adapter.model == "" {
		adapter.Detail = "the worker has no adapter loaded"
	}
	return []*probe{plain, chat}, []*probe{salted, adapter}
}

func (x *examination) probeWords() int {
	const blocks = 6
	words := max(blocks*x.state.BlockSize, 128)
	if x.state.MaxContext > 0 {
		words = min(words, x.state.MaxContext/3)
	}
	return words
}

// skipHiddenScope skips a probe that could end the worker's exact mode.
func (x *examination) skipHiddenScope(ctx context.Context, p *probe) {
	if _, learns := x.dialect.NewDecoder().(engine.ScopeLearner); learns || p.Detail != "" {
		return
	}
	// The events of the first probes may have proved that the scope shows, and the news may be on its way.
	ctx, cancel := context.WithTimeout(ctx, briefEventWait)
	defer cancel()
	if !await(ctx, func() bool {
		x.refresh()
		return p.salt != "" && !x.state.HidesSalt || p.salt == "" && !x.state.HidesAdapter
	}) {
		p.Detail = "no event has yet shown a request's " + p.scope
		x.warn("%s; if this release's events hide it, the first such request lowers the worker's mode", p.Detail)
	}
}

// anAdapter returns the public name of an adapter that the worker has loaded, if any.
func (x *examination) anAdapter() string {
	ready := x.state.ReadyAdapters()
	for _, version := range x.Catalog.List() {
		if slices.Contains(ready, version.EngineName()) {
			return version.Name
		}
	}
	for _, adapter := range x.state.Adapters {
		if adapter.State == worker.AdapterReady && adapter.Digest == "" && !lora.IsEngineName(adapter.EngineName) {
			return adapter.EngineName
		}
	}
	return ""
}

// freshText has digits, punctuation and line breaks, on which tokenizers tend to differ.
func freshText(words int) string {
	vocabulary := strings.Fields("the work of people and time is in order to change a number for each place")
	var text strings.Builder
	text.WriteString(rand.Text() + " (kvrouter doctor):\n\n1234.5, café")
	for i := range words {
		text.WriteString(" " + vocabulary[i%len(vocabulary)])
	}
	return text.String()
}
