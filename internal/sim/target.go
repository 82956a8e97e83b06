package sim

import (
	"cmp"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/kvrouter/kvrouter/internal/sim/core"
)

// target is where in the engine a request goes.
type target struct {
	model string // as the response names it
	scope core.Scope
	rank  *rank
}

func findTarget(p *process, r *request) (t target, err error) {
	if err = r.fields.read("model", &t.model); err != nil {
		return t, err
	}
	t.model = cmp.Or(t.model, p.config.Model)
	switch p.config.Engine {
	case SGLang:
		t.scope, err = sglangScope(p, r, t.model)
	case TRTLLM:
		t.scope, err = trtScope(p, r)
		t.model = p.config.Model
	default:
		t.scope, err = vllmScope(p, r, t.model)
	}
	if err != nil {
		return t, err
	}
	if p.Faults().IgnoreSalt {
		t.scope.Salt = ""
	}
	t.rank, err = chooseRank(p, r)
	return t, err
}

func vllmScope(p *process, r *request, model string) (core.Scope, error) {
	adapter, loaded := p.adapters.find(model)
	if !loaded && model != p.config.Model {
		unknown := refuse(http.StatusNotFound, "The model `%s` does not exist. Valid aliases: %s.", model, p.config.Model)
		unknown.param = "model"
		return core.Scope{}, unknown
	}
	scope := adapter.scope
	if p.config.Engine == Generic || !r.fields.has("cache_salt") {
		return scope, nil
	}
	scope.Salt = r.fields.text("cache_salt")
	switch {
	case scope.Salt == "":
		return scope, invalid("cache_salt", "Parameter 'cache_salt' must be a non-empty string if provided. (parameter=cache_salt)")
	case utf8.RuneCountInString(scope.Salt) > 128 || strings.ContainsAny(scope.Salt, "@/\\\x00"):
		return scope, invalid("cache_salt",
			`Parameter 'cache_salt' must be at most 128 characters and must not contain '@', '/', '\\', or NUL. (parameter=cache_salt)`)
	}
	return scope, nil
}

// sglangScope takes the adapter from BASE:NAME or lora_path. Like the engine, it
// serves the base model for any other name, an adapter's included.
func sglangScope(p *process, r *request, model string) (scope core.Scope, err error) {
	_, name, _ := strings.Cut(model, ":")
	if name = cmp.Or(name, r.fields.text("lora_path")); name != "" {
		adapter, loaded := p.adapters.find(name)
		if !loaded {
			return scope, invalid("", "Got LoRA adapter that has never been loaded: %s", name)
		}
		scope = adapter.scope
	}
	scope.Version += r.fields.text("extra_key")
	err = r.fields.read("cache_salt", &scope.Salt)
	return scope, err
}

// The members that TensorRT-LLM knows on both completion routes, and on each alone.
var (
	trtFields = strings.Fields(`
		model prompt_token_ids best_of echo frequency_penalty logit_bias logprobs max_tokens n presence_penalty response_format
		seed stop stream stream_options temperature top_p user lora_request prompt_ignore_length use_beam_search top_k top_p_min
		min_p repetition_penalty length_penalty early_stopping stop_token_ids include_stop_str_in_output ignore_eos min_tokens
		skip_special_tokens spaces_between_special_tokens truncate_prompt_tokens add_special_tokens disaggregated_params`)
	trtChatFields = strings.Fields(`
		messages top_logprobs max_completion_tokens tools tool_choice parallel_tool_calls reasoning_effort add_generation_prompt
		documents chat_template chat_template_kwargs cache_salt`)
	trtTextFields = strings.Fields(`prompt suffix return_context_logits detokenize`)
)

func trtScope(p *process, r *request) (scope core.Scope, err error) {
	if strings.Contains(r.URL.Path, "/completions") {
		own := trtTextFields
		if strings.Contains(r.URL.Path, "/chat/") {
			own = trtChatFields
		}
		for _, name := range slices.Sorted(maps.Keys(r.fields)) {
			if !slices.Contains(trtFields, name) && !slices.Contains(own, name) {
				return scope, invalid("", "[{'type': 'extra_forbidden', 'loc': ('body', '%s'), 'msg': 'Extra inputs are not permitted'}]", name)
			}
		}
		if r.fields.has("lora_request") {
			if scope, err = p.adapters.loadForTRT(r); err != nil {
				return scope, err
			}
		}
	}
	if scope.Salt = r.fields.text("cache_salt"); r.fields.has("cache_salt") && (scope.Salt == "" || len(scope.Salt) > 256) {
		return scope, invalid("", "cache_salt must be a non-empty string of at most 256 UTF-8 bytes.")
	}
	return scope, nil
}

// chooseRank obeys the client where the engine would, and else balances load.
func chooseRank(p *process, r *request) (*rank, error) {
	pinned := r.Header.Get("X-Data-Parallel-Rank")
	if p.config.Engine == SGLang && r.fields.has("routed_dp_rank") {
		pinned = cmp.Or(pinned, string(r.fields["routed_dp_rank"]))
	}
	index, err := strconv.Atoi(pinned)
	switch isNumber := err == nil; {
	case !isNumber && pinned != "" && p.config.Engine == SGLang:
		return nil, invalid("", "Invalid X-Data-Parallel-Rank header: must be an integer")
	case !isNumber || p.config.Engine == TRTLLM || p.config.Engine == Generic:
		turn := int(p.record.received.Load()+int64(len(p.ranks))-1) % len(p.ranks)
		return slices.MinFunc(slices.Concat(p.ranks[turn:], p.ranks[:turn]), func(a, b *rank) int {
			return cmp.Compare(a.open.Load(), b.open.Load())
		}), nil
	case index < 0 || index >= len(p.ranks):
		return nil, invalid("", "data_parallel_rank %d is out of range [0, %d).", index, len(p.ranks))
	}
	return p.ranks[index], nil
}

// ignoreSGLangScope is for the routes on which SGLang takes neither an adapter nor a salt, and says nothing of it.
func ignoreSGLangScope(p *process, r *request) {
	if p.config.Engine == SGLang {
		delete(r.fields, "cache_salt")
		r.fields["model"] = marshal(p.config.Model)
	}
}
