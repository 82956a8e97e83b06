package prompt

import (
	"cmp"
	"errors"
	"strings"

	"github.com/kvrouter/kvrouter/internal/jinja"
)

// readSGLangAnthropic converts a request to /v1/messages as SGLang does.
func readSGLangAnthropic(e *Encoder, j *job) (chat, error) {
	var c chat
	var lead []string
	if system := j.field("system"); strings.TrimFunc(asString(system), jinja.IsSpace) != "" {
		lead = []string{asString(system)}
	} else {
		lead = blockTexts(asList(system), false)
	}
	c.messages = jinja.List{nil}
	leading := true
	var notes joiner
	for _, item := range asList(j.field("messages")) {
		m := asDict(item)
		leading = leading && m.At("role") == "system"
		switch {
		case m.At("role") != "system" || !e.mergeInlineSystem:
			c.addSGLangAnthropicMessage(e, m)
		case leading:
			lead = append(lead, blockTexts(asParts(m.At("content")), true)...)
		default:
			c.attachSystemNote(strings.Join(blockTexts(asParts(m.At("content")), true), "\n"), &notes)
		}
	}
	c.messages[0] = object("role", "system", "content", strings.Join(lead, "\n"))
	if len(lead) == 0 {
		c.messages = c.messages[1:]
	}
	if thinking := asDict(j.field("thinking")); thinking != nil && e.parsesReasoning {
		// SGLang sets only the name that the template reads.
		c.defaultThinking(thinking.At("type") != "disabled")
	}
	c.effort = asDict(j.field("output_config")).At("effort")
	if c.effort == "xhigh" {
		c.effort = "max"
	}
	return c, c.readSGLangAnthropicTools(asList(j.field("tools")), asDict(j.field("tool_choice")))
}

func (c *chat) readSGLangAnthropicTools(given jinja.List, choice *jinja.Dict) error {
	var tools jinja.List
	for _, item := range given {
		tool := asDict(item)
		schema := asDict(tool.At("input_schema"))
		if kind := kindOf(tool); kind != "" && kind != "custom" {
			continue // one of Anthropic's own
		}
		if schema == nil {
			return errors.New("a tool must have an input_schema")
		}
		if _, typed := schema.Get("type"); !typed {
			schema.Set("type", "object")
		}
		function := setPresent(object(), tool, "name", "description").Set("parameters", schema).Set("strict", tool.At("strict") == true)
		tools = append(tools, sglangTool(setPresent(object("function", function), tool, "defer_loading")))
	}
	c.chooseSGLangTools(tools, kindOf(choice) == "none", choice.At("name"))
	return nil
}

// asParts returns content as a list of parts.
func asParts(content jinja.Value) jinja.List {
	if text := asString(content); text != "" {
		return jinja.List{textPart(text)}
	}
	return asList(content)
}

// blockTexts returns the texts that are not empty.
func blockTexts(blocks jinja.List, trim bool) (texts []string) {
	for _, block := range blocks {
		text := asString(asDict(block).At("text"))
		if trim {
			text = strings.TrimFunc(text, jinja.IsSpace)
		}
		if text != "" {
			texts = append(texts, text)
		}
	}
	return texts
}

// attachSystemNote folds a system message into the turn before it, for a template that allows one only in front.
func (c *chat) attachSystemNote(text string, notes *joiner) {
	if text == "" {
		return
	}
	note, last := "<system>"+text+"</system>", asDict(c.messages[len(c.messages)-1])
	switch role, content := last.At("role"), last.At("content"); {
	case role != "user" && role != "tool":
		c.messages = append(c.messages, object("role", "user", "content", note))
	case asList(content) != nil:
		last.Set("content", append(asList(content), textPart(note)))
	case asString(content) == "":
		last.Set("content", note)
	default:
		last.Set("content", notes.join(asString(content), "\n\n", note))
	}
}

func (c *chat) addSGLangAnthropicMessage(e *Encoder, given *jinja.Dict) {
	role := given.At("role")
	m := object("role", role)
	if text, ok := given.At("content").(string); ok {
		c.messages = append(c.messages, m.Set("content", text))
		return
	}
	var parts, calls jinja.List
	var thoughts []string
	for _, item := range asList(given.At("content")) {
		switch block := asDict(item); kindOf(block) {
		case "text":
			parts = append(parts, textPart(block.At("text")))
		case "image":
			parts = append(parts, imagePart(block))
		case "thinking":
			if thought := asString(block.At("thinking")); thought != "" {
				thoughts = append(thoughts, thought)
			}
		case "tool_use":
			calls = append(calls, functionCall(block.At("id"), asString(block.At("name")), cmp.Or(asDict(block.At("input")), object())))
		case "tool_result":
			if parts != nil {
				c.messages, parts = append(c.messages, object("role", role, "content", textOrParts(parts))), nil
			}
			c.addSGLangToolResult(block)
			c.approximate = c.approximate || role != "user"
		default:
			c.approximate = true
		}
	}
	if thoughts != nil && e.parsesReasoning {
		m.Set("reasoning_content", strings.Join(thoughts, "\n"))
		// For other templates, SGLang puts it in the text, between its parser's own tags.
		c.approximate = c.approximate || !strings.Contains(e.template.source(), "reasoning_content")
	}
	if calls != nil {
		m.Set("tool_calls", calls)
	}
	if parts != nil || calls != nil || role != "user" {
		c.messages = append(c.messages, m.Set("content", textOrParts(parts)))
	}
}

// textOrParts returns a lone text as a string.
func textOrParts(parts jinja.List) jinja.Value {
	switch {
	case len(parts) == 0:
		return ""
	case len(parts) == 1 && kindOf(asDict(parts[0])) == "text":
		return asDict(parts[0]).At("text")
	}
	return parts
}

func (c *chat) addSGLangToolResult(block *jinja.Dict) {
	var parts jinja.List
	for _, item := range asParts(block.At("content")) {
		switch part := asDict(item); kindOf(part) {
		case "text":
			if jinja.Truth(part.At("text")) {
				parts = append(parts, textPart(part.At("text")))
			}
		case "image":
			parts = append(parts, imagePart(part))
		default:
			c.approximate = true
		}
	}
	result := object("role", "tool", "tool_call_id", asString(block.At("tool_use_id")), "content", textOrParts(parts))
	c.messages = append(c.messages, result)
}
