package sim

import "github.com/kvrouter/kvrouter/internal/openai"

func (c *call) renderChat() error {
	if c.Faults().NoRender {
		return errNoRoute
	}
	j, err := c.chatJob(openai.Chat, c.fields)
	if err != nil {
		return err
	}
	return c.reply(rendered(j.choices[0]))
}

func (c *call) renderCompletions() error {
	if c.Faults().NoRender {
		return errNoRoute
	}
	j, err := c.completionsJob()
	if err != nil {
		return err
	}
	var prompts []object
	for i := 0; i < len(j.choices); i += j.n {
		prompts = append(prompts, rendered(j.choices[i]))
	}
	return c.reply(prompts)
}

func rendered(ch *choice) object {
	reply := object{"request_id": newID("render-"), "token_ids": ch.promptTokens(), "model": ch.job.model, "features": nil}
	var ids []string
	var places []object
	for _, media := range ch.request.Media {
		ids, places = append(ids, media.ID), append(places, object{"offset": media.Start, "length": media.Length})
	}
	if len(ids) > 0 {
		reply["features"] = object{"mm_hashes": object{"image": ids}, "mm_placeholders": object{"image": places}}
	}
	return reply
}

func (c *call) tokenize() error {
	if _, err := c.target(); err != nil {
		return err
	}
	var tokens []uint32
	if c.fields.has("messages") {
		// This route lacks some of the fields that shape a real chat prompt.
		prompt, err := c.encodeChat(openai.Chat, c.fields.only("messages", "tools", "chat_template", "chat_template_kwargs",
			"add_generation_prompt", "continue_final_message", "add_special_tokens"))
		if err != nil {
			return err
		}
		tokens = prompt.Tokens
	} else {
		if c.fields["prompt"].Kind() != '"' {
			return invalid("prompt", "Either 'prompt', a string, or 'messages' is required.")
		}
		prompts, err := c.encodeTexts("prompt")
		if err != nil {
			return err
		}
		tokens = prompts[0]
	}
	return c.reply(object{"count": len(tokens), "max_model_len": c.config.ContextLength, "tokens": tokens, "token_strs": nil})
}
