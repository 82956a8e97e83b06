package openai

import (
	"bytes"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

const (
	// MaxSaltBytes is the longest cache salt. Engines take less, and say so themselves.
	MaxSaltBytes = 1024
	// MaxModelBytes is the longest model name.
	MaxModelBytes = 1024
	maxFields     = 1024
)

// Request is a view of a request body: what routing needs, and where each top-level member lies.
type Request struct {
	Endpoint Endpoint
	Body     []byte
	Values   Values

	Model      string // empty if the client named none
	Salt       string // from nvext if it has one, else from the top level
	Stream     bool
	WantsUsage bool // the client asked for usage in its stream
	Choices    int  // n, at least 1
	MaxTokens  int  // 0 if the client set no limit

	Extensions

	fields []field
	form   *form // nil unless the client sent one
	isGet  bool
}

type field struct {
	member
	name []byte
}

// These would change the scope or the accounting behind the router's back.
var refusedFields = []struct{ name, advice string }{
	{"lora_path", "name the adapter in model"},
	{"lora_request", "name the adapter in model"},
	{"extra_key", "use cache_salt"},
	{"kv_cache_report_mode", "it makes the engine announce blocks that it never withdraws"},
	{"kv_transfer_params", "the router pairs workers itself"},
}

// Parse validates body as JSON and returns a view of it. The rest is left for the
// engine to judge. The error is an *apierror.Error.
func Parse(endpoint Endpoint, body []byte) (*Request, error) {
	r := &Request{Endpoint: endpoint, Body: body, fields: make([]field, 0, 8)}
	for _, step := range []func(*Request) error{
		(*Request).locateFields, (*Request).refuseHiddenScopes, (*Request).readScope, (*Request).readExtensions,
	} {
		if err := step(r); err != nil {
			return nil, err
		}
	}
	r.Stream = isTrue(r.Field("stream"))
	r.WantsUsage = isTrue(Member(r.Field("stream_options"), "include_usage"))
	if endpoint.IsCompletion() {
		r.Choices, _ = Count(r.Field("n"))
	}
	r.Choices = max(r.Choices, 1)
	if endpoint.Generates() {
		r.MaxTokens, _ = Count(r.Field(r.MaxTokensField()))
	}
	return r, nil
}

// MaxTokensField names the member that engines take the limit on output from. They ignore those of other endpoints.
func (r *Request) MaxTokensField() string {
	if r.Endpoint == Responses {
		return "max_output_tokens"
	}
	newer := r.Field("max_completion_tokens")
	// SGLang passes over a 0, and vLLM refuses it.
	if limit, ok := Count(newer); r.Endpoint == Chat && !isNull(newer) && (limit > 0 || !ok) {
		return "max_completion_tokens"
	}
	return "max_tokens"
}

// Field returns the raw value of a top-level member, or nil if there is none.
// The last of several wins, as in the engines.
func (r *Request) Field(name string) []byte {
	for _, f := range slices.Backward(r.fields) {
		if string(f.name) == name {
			return r.Body[f.value:f.end]
		}
	}
	return nil
}

func (r *Request) locateFields() error {
	s := scanner{data: r.Body}
	start := s.space(len(r.Body) - len(bytes.TrimPrefix(r.Body, []byte("\ufeff"))))
	if s.at(start) != '{' {
		return apierror.Invalid("", "the request body must be a JSON object")
	}
	end := s.object(start, 0, func(m member) bool {
		r.fields = append(r.fields, field{m, m.name(r.Body)})
		return len(r.fields) <= maxFields
	})
	r.Values = s.values
	switch {
	case end < 0:
		return apierror.Invalid("", "the request body is not valid JSON: %v", s.err())
	case len(r.fields) > maxFields:
		return apierror.Invalid("", "the request body has more than %d top-level fields", maxFields)
	case s.space(end) != len(r.Body):
		return apierror.Invalid("", "the request body is not valid JSON: text follows the object at byte %d", s.space(end))
	}
	return nil
}

func (r *Request) refuseHiddenScopes() error {
	for _, name := range []string{"model", "cache_salt", "nvext"} {
		times := 0
		for _, f := range r.fields {
			if string(f.name) == name {
				times++
			}
		}
		if times > 1 {
			return apierror.Invalid(name, "%s is given more than once", name)
		}
	}
	engineArguments := r.Field("vllm_xargs")
	for _, refused := range refusedFields {
		if !isNull(r.Field(refused.name)) || !isNull(Member(engineArguments, refused.name)) {
			return apierror.Invalid(refused.name, "%s is not accepted: %s", refused.name, refused.advice)
		}
	}
	return nil
}

func (r *Request) readScope() (err error) {
	if r.Model, err = optionalText("model", r.Field("model"), MaxModelBytes); err != nil {
		return err
	}
	if r.Salt, err = optionalText("cache_salt", r.Field("cache_salt"), MaxSaltBytes); err != nil {
		return err
	}
	salts, extension := 0, r.Field("nvext")
	for m := range members(extension) {
		if string(m.name(extension)) != "cache_salt" {
			continue
		}
		if salts++; salts > 1 {
			return apierror.Invalid("nvext.cache_salt", "nvext.cache_salt is given more than once")
		}
		salt, err := optionalText("nvext.cache_salt", extension[m.value:m.end], MaxSaltBytes)
		if err != nil {
			return err
		}
		if salt != "" {
			r.Salt = salt
		}
	}
	return nil
}

func optionalText(param string, raw []byte, maxBytes int) (string, error) {
	if isNull(raw) {
		return "", nil
	}
	if len(raw) > len(`\u0000`)*maxBytes+2 && raw[0] == '"' { // not worth decoding
		return "", apierror.Invalid(param, "%s is longer than %d bytes", param, maxBytes)
	}
	text, ok := String(raw)
	switch {
	case !ok:
		return "", apierror.Invalid(param, "%s must be a string", param)
	case len(text) > maxBytes:
		return "", apierror.Invalid(param, "%s is longer than %d bytes", param, maxBytes)
	case strings.ContainsRune(text, utf8.RuneError):
		// Decoding maps every broken sequence to this rune, which would merge distinct scopes.
		return "", apierror.Invalid(param, "%s is not valid Unicode", param)
	}
	return text, nil
}

// isTrue follows pydantic, which the engines validate with.
func isTrue(raw []byte) bool {
	if text, ok := String(raw); ok {
		return slices.Contains([]string{"true", "t", "yes", "y", "on", "1"}, strings.ToLower(text))
	}
	n, _ := Count(raw)
	return n == 1
}

// SkipsCache reports whether the request asks for something that makes engines
// recompute the whole prompt, however much of it they hold.
func (r *Request) SkipsCache() bool {
	return !isNull(r.Field("prompt_logprobs")) || !isNull(r.Field("prompt_logprob_token_ids")) || isTrue(r.Field("echo"))
}

// InBackground reports whether the request asks for a response that goes on without its client.
func (r *Request) InBackground() bool {
	return r.Endpoint == Responses && isTrue(r.Field("background"))
}

// samplingParams yields the raw sampling_params of SGLang's /generate, of which a batch may have one for each prompt.
func (r *Request) samplingParams(yield func([]byte) bool) {
	raw := r.Field("sampling_params")
	if !yield(raw) {
		return
	}
	for start, end := range items(raw, 0) {
		if !yield(raw[start:end]) {
			return
		}
	}
}
