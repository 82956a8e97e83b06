package prompt

import (
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/openai"
)

func TestTextIsTokenizedOnlyWithinTheLimits(t *testing.T) {
	text := strings.Repeat("Zähle 12345 words. ", 5000)
	req := request(t, openai.Completions, `{"prompt":["`+text+`","`+text+`"]}`)
	whole := must(builtin().Encode(req, testScope))[0]
	for _, c := range []struct {
		limits      Limits
		least, most int // tokens of both prompts
	}{
		{Limits{Context: whole.Length, TextBytes: 2 * len(text)}, 2 * whole.Length, 2 * whole.Length},
		{Limits{Context: 500, TextBytes: 1 << 30}, 2 * 500, 2 * 8 * 500},
		{Limits{Context: 1 << 20, TextBytes: 10_000}, 1000, 10_000},
	} {
		tokens := 0
		for _, p := range must(builtin().EncodeWithin(req, testScope, c.limits)) {
			tokens += len(p.Tokens)
			if !slices.Equal(p.Tokens, whole.Tokens[:len(p.Tokens)]) || p.Exact != (len(p.Tokens) == whole.Length) {
				t.Errorf("%+v: %d tokens are not the text's first, or are wrongly called exact", c.limits, len(p.Tokens))
			}
			if len(p.Tokens) > 0 && (p.Length < whole.Length*95/100 || p.Length > whole.Length*105/100) {
				t.Errorf("%+v: a length of %d is estimated as %d", c.limits, whole.Length, p.Length)
			}
		}
		if tokens < c.least || tokens > c.most {
			t.Errorf("%+v gives %d tokens", c.limits, tokens)
		}
	}
}

func TestReadingManySmallPartsTakesMemoryInProportion(t *testing.T) {
	const refusesLateSystem = `{% for m in messages %}{% if m.role == "system" and not loop.first %}{{ raise_exception("") }}{% endif %}{% endfor %}a`
	template := filepath.Join(folder(t, files{"t.jinja": refusesLateSystem}), "t.jinja")
	words := strings.Repeat("a ", 50)
	for _, c := range []struct {
		engine     string
		endpoint   openai.Endpoint
		body, item string
	}{
		{"", openai.Messages, `{"messages":[{"role":"user","content":"a"},ITEMS]}`, `{"role":"system","content":"WORDS"}`},
		{"", openai.Responses, `{"input":"a","tools":[{"type":"namespace","name":"` + strings.Repeat(words, 1000) + `","tools":[ITEMS]}]}`, `{"type":"function","name":"WORDS"}`},
		{sglangName, openai.Chat, `{"messages":[{"role":"assistant","content":[ITEMS]}]}`, `{"type":"thinking","thinking":"WORDS"}`},
		{sglangName, openai.Messages, `{"messages":[{"role":"user","content":"a"},ITEMS]}`, `{"role":"system","content":"WORDS"}`},
		{sglangName, openai.Responses, `{"input":[ITEMS]}`, `{"role":"assistant","content":"WORDS"},{"type":"reasoning","summary":[{"text":"WORDS"}]}`},
		{sglangName, openai.Responses, `{"input":[ITEMS]}`, `{"type":"function_call","name":"WORDS"}`},
	} {
		e, item := load(t, Source{Tokenizer: BuiltinName, ChatTemplate: template, Engine: c.engine}), strings.ReplaceAll(c.item, "WORDS", words)
		req := request(t, c.endpoint, strings.Replace(c.body, "ITEMS", strings.Repeat(item+",", 3000)+item, 1))
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, _ = e.Render(req) // it may give up
		runtime.ReadMemStats(&after)
		if taken := int(after.TotalAlloc - before.TotalAlloc); taken > 50*len(req.Body) {
			t.Errorf("%q on %s: %d bytes of %s took %d", c.engine, c.endpoint, len(req.Body), c.item, taken)
		}
	}
}
