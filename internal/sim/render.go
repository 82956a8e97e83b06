package sim

import "github.com/kvrouter/kvrouter/internal/openai"

func renderChat(p *process, w *reply, r *request) error {
	if p.Faults().NoRender {
		return errNoRoute
	}
	j, err := chatJob(p, r, openai.Chat, r.fields)
	if err != nil {
		return err
	}
	return w.json(rendered(j.choices[0]))
}

func renderCompletions(p *process, w *reply, r *request) error {
	if p.Faults().NoRender {
		return errNoRoute
	}
	j, err := completionsJob(p, r)
	if err != nil {
		return err
	}
	var prompts []object
	for i := 0; i < len(j.choices); i += j.n {
		prompts = append(prompts, rendered(j.choices[i]))
	}
	return w.json(prompts)
}

func rendered(ch *choice) object {
	answer := object{"request_id": newID("render-"), "token_ids": ch.promptTokens(), "model": ch.job.model, "features": nil}
	var ids []string
	var places []object
	for _, media := range ch.request.Media {
		ids, places = append(ids, media.ID), append(places, object{"offset": media.Start, "length": media.Length})
	}
	if len(ids) > 0 {
		answer["features"] = object{"mm_hashes": object{"image": ids}, "mm_placeholders": object{"image": places}}
	}
	return answer
}

func tokenize(p *process, w *reply, r *request) error {
	if _, err := findTarget(p, r); err != nil {
		return err
	}
	var tokens []uint32
	if r.fields.has("messages") {
		// This route lacks some of the fields that shape a real chat prompt.
		prompt, err := p.prompts.encodeChat(openai.Chat, r.fields.only("messages", "tools", "chat_template", "chat_template_kwargs",
			"add_generation_prompt", "continue_final_message", "add_special_tokens"))
		if err != nil {
			return err
		}
		tokens = prompt.Tokens
	} else {
		if r.fields["prompt"].Kind() != '"' {
			return invalid("prompt", "Either 'prompt', a string, or 'messages' is required.")
		}
		prompts, err := p.prompts.encodeTexts(r.fields, "prompt")
		if err != nil {
			return err
		}
		tokens = prompts[0]
	}
	return w.json(object{"count": len(tokens), "max_model_len": p.config.ContextLength, "tokens": tokens, "token_strs": nil})
}

// detokenize answers with vLLM's prompt, or with SGLang's text.
func detokenize(p *process, w *reply, r *request) error {
	if _, err := findTarget(p, r); err != nil {
		return err
	}
	var tokens []uint32
	if !r.fields.has("tokens") || r.fields.read("tokens", &tokens) != nil {
		return invalid("tokens", "Field required: tokens, as a list of token ids")
	}
	name := "prompt"
	if p.config.Engine == SGLang {
		name = "text"
	}
	return w.json(object{name: p.prompts.encoder.Tokenizer().Decode(tokens)})
}
