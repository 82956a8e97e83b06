package prompt

import (
	"errors"

	"github.com/kvrouter/kvrouter/internal/jinja"
)

// storedAnswerMark stands for the answer that previous_response_id names, so that what follows it can be told apart.
const storedAnswerMark = "\ue000stored answer\ue000"

// maxNamespaceBytes bounds a name that is copied for each of its tools.
const maxNamespaceBytes = 256

// startResponses reads what all engines make alike of a request to /v1/responses, and returns its input as items.
func startResponses(j *job) (c chat, items jinja.List) {
	c = chat{
		variables: asDict(j.field("chat_template_kwargs")),
		effort:    asDict(j.field("reasoning")).At("effort"),
		detached:  jinja.Truth(j.field("previous_response_id")),
	}
	if instructions := j.field("instructions"); jinja.Truth(instructions) {
		c.messages = jinja.List{object("role", "system", "content", instructions)}
	}
	if c.detached {
		c.messages = append(c.messages, object("role", "user", "content", "?"), object("role", "assistant", "content", storedAnswerMark))
	}
	given := j.field("input")
	if text, ok := given.(string); ok {
		return c, jinja.List{object("role", "user", "content", text)}
	}
	return c, asList(given)
}

// readVLLMResponses converts a request to /v1/responses as vLLM does.
func readVLLMResponses(_ *Encoder, j *job) (chat, error) {
	c, items := startResponses(j)
	c.special = true
	for _, item := range items {
		if err := c.addResponseItem(asDict(item)); err != nil {
			return c, err
		}
		kind, status := kindOf(asDict(item)), asDict(item).At("status")
		c.continueFinal = (kind == "" || kind == "message" || kind == "reasoning") && (status == "in_progress" || status == "incomplete")
	}
	c.promptToReply = !c.continueFinal

	var tools jinja.List
	for _, item := range asList(j.field("tools")) {
		tool := asDict(item)
		group, namespace := jinja.List{tool}, ""
		if kindOf(tool) == "namespace" {
			group, namespace = asList(tool.At("tools")), asString(tool.At("name"))
		}
		if len(namespace) > maxNamespaceBytes {
			return c, errors.New("a namespace of tools has too long a name")
		}
		for _, member := range group {
			if f := asDict(member); kindOf(f) == "function" {
				tools = append(tools, functionTool(f.Set("name", qualifiedName(namespace, f)), f.At("parameters")))
			} else {
				c.approximate = true // vLLM turns some other kinds of tool into functions of its own wording
			}
		}
	}
	if tools != nil {
		c.tools = tools
	}
	return c, nil
}

func (c *chat) addResponseItem(item *jinja.Dict) error {
	switch kind := kindOf(item); {
	case kind == "function_call", kind == "custom_tool_call":
		arguments := item.At("arguments")
		if kind == "custom_tool_call" {
			arguments = object("input", asString(item.At("input")))
		}
		m, name := c.openAssistant(""), qualifiedName(asString(item.At("namespace")), item)
		m.Set("tool_calls", append(asList(m.At("tool_calls")), functionCall(item.At("call_id"), name, arguments)))
	case kind == "function_call_output", kind == "custom_tool_call_output":
		c.messages = append(c.messages, object("role", "tool", "content", item.At("output"), "tool_call_id", item.At("call_id")))
	case kind == "reasoning":
		source := item.At("content")
		if !jinja.Truth(source) {
			source = item.At("summary")
		}
		c.openAssistant("reasoning").Set("reasoning", firstText(source))
	case item.At("role") == "assistant":
		c.openAssistant("content").Set("content", firstText(item.At("content")))
	case item.At("role") != nil:
		c.messages = append(c.messages, item)
	default:
		return errors.New("input has an item of a type that we do not convert")
	}
	return nil
}

func qualifiedName(namespace string, function *jinja.Dict) string {
	if namespace != "" {
		namespace += "__"
	}
	return namespace + asString(function.At("name"))
}

// openAssistant returns the last message if it is the assistant's and lacks the key, and else adds one.
func (c *chat) openAssistant(key string) *jinja.Dict {
	if n := len(c.messages); n > 0 {
		if last := asDict(c.messages[n-1]); last.At("role") == "assistant" && last.At(key) == nil {
			return last
		}
	}
	m := object("role", "assistant")
	c.messages = append(c.messages, m)
	return m
}

// firstText returns a string, or the text of a list's first part: vLLM drops the others.
func firstText(content jinja.Value) string {
	if parts := asList(content); len(parts) > 0 {
		return asString(asDict(parts[0]).At("text"))
	}
	return asString(content)
}
