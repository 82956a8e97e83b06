package prompt

import (
	"errors"
	"slices"
	"strings"

	"github.com/kvrouter/kvrouter/internal/jinja"
)

// developerLabel starts the system message that SGLang makes of a developer's.
const developerLabel = "Developer instructions:\n"

// readSGLangResponses converts a request to /v1/responses as SGLang does.
func readSGLangResponses(e *Encoder, j *job) (chat, error) {
	if e.harmony {
		return chat{}, errRenderedByCode
	}
	c, items := startResponses(j)
	c.readSGLangEffort(c.effort, nil, nil)
	var content, reasoning joiner
	for _, item := range items {
		m, err := sglangResponseMessage(asDict(item), &j.decoder)
		if err != nil {
			return c, err
		}
		if m != nil && !c.mergeAssistant(m, &content, &reasoning) {
			c.messages = append(c.messages, m)
		}
	}
	if e.mergeInlineSystem {
		c.gatherSystemMessages()
	}
	var tools jinja.List
	for _, item := range asList(j.field("tools")) {
		tool := asDict(item)
		if kindOf(tool) != "function" {
			c.approximate = true // SGLang turns some other kinds of tool into functions of its own wording
			continue
		}
		function := object("name", tool.At("name"), "description", tool.At("description"), "parameters", tool.At("parameters"))
		tools = append(tools, sglangTool(object("function", function.Set("strict", tool.At("strict") == true))))
	}
	choice := j.field("tool_choice")
	c.chooseSGLangTools(tools, choice == "none", asDict(choice).At("name"))
	return c, nil
}

// sglangResponseMessage returns nil for an item that is dropped.
func sglangResponseMessage(item *jinja.Dict, decoder *jinja.Decoder) (*jinja.Dict, error) {
	switch kindOf(item) {
	case "function_call", "custom_tool_call":
		arguments, _ := decoder.DecodeString(asString(item.At("arguments"))) // SGLang too takes what is not an object for none
		if kindOf(item) == "custom_tool_call" {
			arguments = object("input", asString(item.At("input")))
		} else if asDict(arguments) == nil {
			arguments = object()
		}
		call := functionCall(item.At("call_id"), asString(item.At("name")), arguments)
		return object("role", "assistant", "tool_calls", jinja.List{call}), nil
	case "function_call_output", "custom_tool_call_output":
		output := sglangResponseContent(item.At("output"))
		isMedium := func(part jinja.Value) bool { return modalities[kindOf(asDict(part))] != "" }
		if parts, ok := output.(jinja.List); ok && !slices.ContainsFunc(parts, isMedium) {
			output = strings.Join(blockTexts(parts, false), "")
		}
		return object("role", "tool", "tool_call_id", item.At("call_id"), "content", output), nil
	case "reasoning":
		texts := blockTexts(asList(item.At("summary")), false)
		if texts == nil {
			texts = blockTexts(asList(item.At("content")), false)
		}
		if texts == nil {
			return nil, nil
		}
		return object("role", "assistant", "reasoning_content", strings.Join(texts, "\n")), nil
	case "", "message":
		m := setPresent(object(), item, "role", "phase").Set("content", sglangResponseContent(item.At("content")))
		if m.At("role") == "developer" {
			labelAsDeveloper(m)
		}
		return m, nil
	}
	return nil, errors.New("input has an item of a type that we do not convert")
}

func sglangResponseContent(content jinja.Value) jinja.Value {
	given, isList := content.(jinja.List)
	if !isList {
		return content
	}
	parts := slices.Clone(given)
	for i, part := range parts {
		if textKeys[kindOf(asDict(part))] == "text" {
			parts[i] = textPart(asDict(part).At("text"))
		}
	}
	return parts
}

func labelAsDeveloper(m *jinja.Dict) {
	m.Set("role", "system")
	if text, ok := m.At("content").(string); ok {
		m.Set("content", developerLabel+text)
	}
	for _, part := range asList(m.At("content")) {
		if text, ok := asDict(part).At("text").(string); ok {
			asDict(part).Set("text", developerLabel+text)
			return
		}
	}
}

// mergeAssistant adds m to the last message, if both are parts of one answer.
func (c *chat) mergeAssistant(m *jinja.Dict, content, reasoning *joiner) bool {
	if len(c.messages) == 0 || m.At("role") != "assistant" {
		return false
	}
	last := asDict(c.messages[len(c.messages)-1])
	onlyHas := func(d *jinja.Dict, key string) bool { return d.Len() == 2 && d.At(key) != nil }
	phase := asString(last.At("phase"))
	sameAnswer := phase == asString(m.At("phase")) || onlyHas(last, "reasoning_content") || phase == "commentary" && onlyHas(m, "tool_calls")
	if last.At("role") != "assistant" || !sameAnswer {
		return false
	}
	setPresent(last, m, "phase")
	merge := func(key, separator string, texts *joiner) {
		switch before, added := last.At(key), m.At(key); {
		case !jinja.Truth(added):
		case !jinja.Truth(before):
			last.Set(key, added)
		case asString(before) != "" && asString(added) != "":
			last.Set(key, texts.join(asString(before), separator, asString(added)))
		default:
			last.Set(key, append(asParts(before), asParts(added)...))
		}
	}
	merge("content", "\n\n", content)
	merge("reasoning_content", "\n", reasoning)
	merge("tool_calls", "", nil) // always a list
	return true
}

// gatherSystemMessages joins all system text in one message, in front.
func (c *chat) gatherSystemMessages() {
	var texts []string
	c.messages = slices.DeleteFunc(c.messages, func(item jinja.Value) bool {
		isSystem := asDict(item).At("role") == "system"
		if isSystem {
			texts = append(texts, blockTexts(asParts(asDict(item).At("content")), false)...)
		}
		return isSystem
	})
	if texts != nil {
		c.messages = slices.Insert(c.messages, 0, jinja.Value(object("role", "system", "content", strings.Join(texts, "\n\n"))))
	}
}
