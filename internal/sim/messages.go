package sim

import "github.com/kvrouter/kvrouter/internal/openai"

// messages serves Anthropic's API.
func messages(p *process, w *reply, r *request) error {
	if !r.fields.has("max_tokens") {
		return invalid("max_tokens", "Field required: max_tokens")
	}
	j, err := chatJob(p, r, openai.Messages, r.fields)
	if err != nil {
		return err
	}
	message := object{
		"id": newID("msg_"), "type": "message", "role": "assistant", "model": j.model,
		"content": []object{}, "stop_reason": nil, "stop_sequence": nil,
	}
	j.onToken = func(ch *choice, position int) {
		if position == 0 { // cached tokens come only with the last usage
			message["usage"] = object{"input_tokens": ch.request.Length, "output_tokens": 0}
			w.event("message_start", object{"message": message})
			w.event("content_block_start", object{"index": 0, "content_block": object{"type": "text", "text": ""}})
		}
		w.event("content_block_delta", object{"index": 0, "delta": object{"type": "text_delta", "text": ch.pieces[position]}})
	}
	if err := j.run(w); err != nil {
		return err
	}
	if j.stream {
		w.event("content_block_stop", object{"index": 0})
		w.event("message_delta", object{"delta": object{"stop_reason": "max_tokens", "stop_sequence": nil}, "usage": anthropicUsage(j.usage())})
		w.event("message_stop", object{})
		return w.writeEvents()
	}
	message["content"] = []object{{"type": "text", "text": j.choices[0].text()}}
	message["stop_reason"], message["usage"] = "max_tokens", anthropicUsage(j.usage())
	return w.json(message)
}

// anthropicUsage splits the prompt three ways; the parts add up to its length.
func anthropicUsage(u usage) object {
	if !u.hasCached {
		return object{"input_tokens": u.prompt, "output_tokens": u.output}
	}
	return object{
		"input_tokens": u.prompt - u.cached - u.created, "output_tokens": u.output,
		"cache_read_input_tokens": u.cached, "cache_creation_input_tokens": u.created,
	}
}

func countTokens(p *process, w *reply, r *request) error {
	if _, err := findTarget(p, r); err != nil {
		return err
	}
	prompt, err := p.prompts.encodeChat(openai.CountTokens, r.fields)
	if err != nil {
		return err
	}
	return w.json(object{"input_tokens": len(prompt.Tokens)})
}
