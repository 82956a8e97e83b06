package call

import (
	"bytes"
	"cmp"
	"errors"
	"iter"
	"slices"

	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
)

// These stand for what the tenant may not know of.
const (
	hiddenAdapter = "(another adapter)"
	hiddenModel   = "(another model)"
)

// Names puts the names that a tenant knows in place of engine-side names of adapters, and hides those that it may not use.
type Names struct {
	router   *router.Router
	tenant   *access.Tenant
	adapters map[string]string // nil until an engine-side name is met
	sent     []byte            // the client's body
}

// publicAdapterName returns what the tenant calls the adapter that engines know by a name. Of one that has
// been removed, only the stem is left.
func (n *Names) publicAdapterName(engineName string) string {
	if n.adapters == nil {
		n.adapters = n.router.AdapterNames()
	}
	stem := lora.Stem(engineName)
	if name := cmp.Or(n.adapters[stem], stem); n.tenant.MayUse(name) {
		return name
	}
	return hiddenAdapter
}

// AppendError appends an engine's error, JSON or not, with public names for adapters.
// It looks at every word, because an engine that lacks one adapter may list those that it has.
func (n *Names) AppendError(out, text []byte) []byte {
	text = n.hideModels(text)
	copied := 0
	for start, end := range words(text) {
		word := string(text[start:end])
		if !lora.IsEngineName(word) {
			continue
		}
		quoted := openai.Quote(n.publicAdapterName(word))
		out, copied = append(append(out, text[copied:start]...), quoted[1:len(quoted)-1]...), end
	}
	return append(out, text[copied:]...)
}

// hideModels replaces the names of the base models, and of the engines' own adapters, that the tenant may not use.
// It leaves one that the client sent, or an error that quotes the request would tell which guesses exist.
func (n *Names) hideModels(text []byte) []byte {
	if n.tenant.MayUseAll() {
		return text
	}
	names := n.router.ModelsKnownToEngines()
	slices.SortFunc(names, func(a, b string) int { return len(b) - len(a) }) // one may be part of another
	for _, name := range names {
		if n.tenant.MayUse(name) || indexName(text, name) < 0 || indexName(n.sent, name) >= 0 {
			continue
		}
		var hidden []byte
		for at := indexName(text, name); at >= 0; at = indexName(text, name) {
			hidden, text = append(append(hidden, text[:at]...), hiddenModel...), text[at+len(name):]
		}
		text = append(hidden, text...)
	}
	return text
}

// indexName finds a name that is neither part of a longer word nor a JSON key, or returns -1.
func indexName(text []byte, name string) int {
	for from := 0; ; {
		i := bytes.Index(text[from:], []byte(name))
		if i < 0 {
			return -1
		}
		start := from + i
		rest := bytes.TrimPrefix(text[start+len(name):], []byte("."))
		starts := start == 0 || !inWord(text[start-1]) || start > 1 && text[start-2] == '\\'
		if starts && (len(rest) == 0 || !inWord(rest[0])) && !bytes.HasPrefix(rest, []byte(`":`)) {
			return start
		}
		from = start + 1
	}
}

func inWord(c byte) bool { return (c|0x20)-'a' < 26 || c-'0' < 10 || c == '.' || c == '_' || c == '-' }

// words yields the bounds of each run of the characters of engine-side names, without full stops
// at its end, and without the letters of a JSON escape before it.
func words(text []byte) iter.Seq2[int, int] {
	return func(yield func(start, end int) bool) {
		for at := 0; at < len(text); {
			switch start := at; {
			case bytes.HasPrefix(text[at:], []byte(`\u`)):
				at += len(`\u0000`)
			case text[at] == '\\':
				at += len(`\n`)
			case !inWord(text[at]):
				at++
			default:
				for at < len(text) && inWord(text[at]) {
					at++
				}
				if !yield(start, start+len(bytes.TrimRight(text[start:at], "."))) {
					return
				}
			}
		}
	}
}

// PublicError is AppendError for the router's own refusals, which name base models and quote engines.
func (n *Names) PublicError(err error) error {
	refusal, ok := errors.AsType[*apierror.Error](err)
	if !ok || refusal.Param == "model" { // which quotes the client
		return err
	}
	changed := *refusal
	changed.Message = string(n.AppendError(nil, []byte(refusal.Message)))
	return &changed
}

// AppendStoredResponse appends text, whose JSON is data, with the public name of the model or adapter that made the response in it.
// That is hidden from a tenant who reached it only through an alias.
func (n *Names) AppendStoredResponse(out, text, data []byte) []byte {
	if openai.ReportsError(data) {
		return n.AppendError(out, text)
	}
	model := openai.Member(unwrapResponse(data), "model")
	switch name, _ := openai.String(model); {
	case lora.IsEngineName(name):
		return openai.AppendRenamed(out, text, model, openai.Quote(n.publicAdapterName(name)))
	case name != "" && !n.tenant.MayUse(name):
		return openai.AppendRenamed(out, text, model, openai.Quote(hiddenModel))
	}
	return append(out, text...)
}
