package prompt

import (
	"errors"
	"strings"
	"time"

	"github.com/kvrouter/kvrouter/internal/jinja"
)

// readVLLMAnthropic converts a request to /v1/messages as vLLM does.
func readVLLMAnthropic(e *Encoder, j *job) (chat, error) {
	c := chat{
		variables:     asDict(j.field("chat_template_kwargs")),
		effort:        asDict(j.field("output_config")).At("effort"),
		promptToReply: true,
	}
	if kind := asDict(j.field("thinking")).At("type"); kind == "disabled" || kind == "between_tools" {
		c.effort = "none"
	}
	system := j.field("system")
	lead := asString(system)
	if lead == "" {
		lead = systemText(system)
	}
	c.messages = jinja.List{nil} // room for the system message
	var leads joiner
	for _, item := range asList(j.field("messages")) {
		m := asDict(item)
		if m.At("role") != "system" {
			c.addAnthropicMessage(m)
		} else if text := c.inlineSystem(m.At("content")); e.mergeInlineSystem {
			lead = leads.join(lead, text)
		} else if text != "" {
			c.messages = append(c.messages, object("role", "system", "content", text))
		}
	}
	c.messages[0] = object("role", "system", "content", lead)
	if lead == "" {
		c.messages = c.messages[1:]
	}
	var err error
	c.tools, err = anthropicTools(j.field("tools"))
	return c, err
}

func anthropicTools(given jinja.Value) (jinja.Value, error) {
	if given == nil {
		return nil, nil
	}
	tools := jinja.List{}
	for _, item := range asList(given) {
		schema := asDict(asDict(item).At("input_schema"))
		if schema == nil {
			return nil, errors.New("a tool must have an input_schema")
		}
		if _, typed := schema.Get("type"); !typed {
			schema.Set("type", "object")
		}
		tools = append(tools, functionTool(asDict(item), schema))
	}
	return tools, nil
}

func systemText(content jinja.Value) string {
	blocks := asList(content)
	if blocks == nil {
		blocks = jinja.List{textPart(content)}
	}
	var b strings.Builder
	for _, block := range blocks {
		if text := asString(asDict(block).At("text")); !strings.HasPrefix(text, billingHeader) {
			b.WriteString(text)
		}
	}
	return b.String()
}

func (c *chat) inlineSystem(content jinja.Value) string {
	for _, block := range asList(content) {
		// Other blocks here add or remove tools, which we do not follow.
		c.approximate = c.approximate || asDict(block).At("type") != "text"
	}
	return systemText(content)
}

func imagePart(block *jinja.Dict) *jinja.Dict {
	return object("type", "image_url", "image_url", block.At("source"))
}

func (c *chat) addAnthropicMessage(given *jinja.Dict) {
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
			if jinja.Truth(block.At("text")) {
				parts = append(parts, textPart(block.At("text")))
			}
		case "image":
			parts = append(parts, imagePart(block))
		case "thinking":
			thoughts = append(thoughts, asString(block.At("thinking")))
		case "tool_use":
			calls = append(calls, functionCall(block.At("id"), asString(block.At("name")), block.At("input")))
		case "tool_result":
			c.addToolResult(block)
			c.approximate = c.approximate || role != "user"
		case "redacted_thinking", "tool_reference":
		default:
			c.approximate = true
		}
	}
	if thoughts != nil {
		m.Set("reasoning", strings.Join(thoughts, ""))
	}
	if parts != nil || role != "user" {
		c.messages = append(c.messages, m.Set("content", parts).Set("tool_calls", calls))
	}
}

// addToolResult adds a tool's message, and then a user's for any images in it.
func (c *chat) addToolResult(block *jinja.Dict) {
	var texts []string
	var images, references jinja.List
	if text, ok := block.At("content").(string); ok {
		texts = []string{text}
	}
	for _, item := range asList(block.At("content")) {
		switch part := asDict(item); kindOf(part) {
		case "text":
			texts = append(texts, asString(part.At("text")))
		case "image":
			images = append(images, imagePart(part))
		case "tool_reference":
			name := part.At("tool_name")
			if !jinja.Truth(name) {
				name = part.At("name")
			}
			references = append(references, object("type", "tool_reference", "name", name))
		}
	}
	var content jinja.Value = strings.Join(texts, "\n")
	if references != nil {
		if content != "" {
			references = append(references, textPart(content))
		}
		content = references
	}
	c.messages = append(c.messages, object("role", "tool", "tool_call_id", asString(block.At("tool_use_id")), "content", content))
	if images != nil {
		c.messages = append(c.messages, object("role", "user", "content", images))
	}
}

// refusesInlineSystem runs the engines' probe of whether a system message may follow other messages. vLLM asks only that
// the template does not fail, and SGLang also that it shows the message.
// The probe's Jinja lacks the functions and the tag that transformers adds, so their use fails it too.
func (e *Encoder) refusesInlineSystem(t *chatTemplate) bool {
	if t == nil || strings.Contains(t.Source(), "endgeneration") {
		return true
	}
	const inline = "an_inline_system_message"
	user := object("role", "user", "content", "t")
	messages := jinja.List{object("role", "system", "content", "t"), user, object("role", "system", "content", inline), user}
	variables := object("messages", messages, "add_generation_prompt", false,
		"raise_exception", jinja.Undefined(), "strftime_now", jinja.Undefined())
	text, err := t.Render(nil, variables, time.Time{})
	return err != nil || e.sglang && !strings.Contains(stringOf(text), inline)
}
