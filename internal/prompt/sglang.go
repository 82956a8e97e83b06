package prompt

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kvrouter/kvrouter/internal/jinja"
)

// readSGLangChat reads a chat completion as SGLang does.
func readSGLangChat(_ *Encoder, j *job) (chat, error) {
	c := chat{
		messages:      asList(j.field("messages")),
		variables:     asDict(j.field("chat_template_kwargs")),
		continueFinal: j.flag("continue_final_message", false),
	}
	c.readSGLangEffort(j.field("reasoning_effort"), asDict(j.field("reasoning")), asDict(j.field("thinking")))
	tools, choice := jinja.List{}, j.field("tool_choice")
	for _, item := range asList(j.field("tools")) {
		if asString(asDict(asDict(item).At("function")).At("name")) == "" {
			return c, errors.New("tools must be a list of named functions")
		}
		tools = append(tools, sglangTool(asDict(item)))
	}
	c.chooseSGLangTools(tools, choice == "none", asDict(asDict(choice).At("function")).At("name"))
	return c, nil
}

// readSGLangEffort merges the three members that can ask for reasoning. Later ones win.
func (c *chat) readSGLangEffort(effort jinja.Value, reasoning, thinking *jinja.Dict) {
	for _, given := range []jinja.Value{effort, reasoning.At("reasoning_effort"), reasoning.At("effort"), thinking.At("effort")} {
		if given != nil {
			c.effort = given
		}
	}
	if c.effort == "off" {
		c.effort = "none"
	}
	switch {
	case thinking.At("type") != nil:
		c.defaultThinking(thinking.At("type") != "disabled")
	case c.effort != nil:
		c.defaultThinking(c.effort != "none")
	case thinking != nil, jinja.Truth(reasoning.At("enabled")), jinja.Truth(reasoning.At("enable")):
		c.defaultThinking(true)
	}
}

// defaultThinking sets both names of the switch, where the request's own variables do not.
func (c *chat) defaultThinking(on bool) {
	variables := object("thinking", on, "enable_thinking", on)
	for name, v := range c.variables.All() {
		variables.Set(name, v)
	}
	c.variables = variables
}

// chooseSGLangTools keeps the tools that the model may call, since SGLang shows it no others.
func (c *chat) chooseSGLangTools(tools jinja.List, none bool, only jinja.Value) {
	if name := asString(only); name != "" {
		tools = slices.DeleteFunc(tools, func(tool jinja.Value) bool {
			return asString(asDict(asDict(tool).At("function")).At("name")) != name
		})
	}
	if len(tools) > 0 && !none {
		c.tools = tools
	}
}

// sglangTool rebuilds a tool: its function's known keys in the client's order, and then the missing ones.
func sglangTool(tool *jinja.Dict) *jinja.Dict {
	given, function := asDict(tool.At("function")), jinja.NewDict(4)
	for key, v := range given.All() {
		if key == "name" || key == "description" || key == "parameters" || v != nil && (key == "strict" || key == "defer_loading") {
			function.Set(key, v)
		}
	}
	function.Set("description", given.At("description")).Set("parameters", given.At("parameters"))
	if given.At("defer_loading") == nil {
		setPresent(function, tool, "defer_loading")
	}
	return setPresent(object("type", "function", "function", function), tool, "type", "defer_loading")
}

// sglangRenderer renders one chat as SGLang does. It leaves the request's own values as they are.
type sglangRenderer struct {
	mediaLog
	template  *chatTemplate
	decoder   *jinja.Decoder
	chat      chat
	variables *jinja.Dict
	// answerStart is the text of a message to continue, which SGLang tokenizes apart from the rest.
	answerStart string
}

func (e *Encoder) renderSGLangChat(j *job, c chat) (input, error) {
	variables := e.variables.Clone()
	if c.effort != nil {
		variables.Set("reasoning_effort", c.effort)
	}
	for name, v := range c.variables.All() {
		switch {
		case name == "chat_template" || name == "messages" || name == "tools":
			return input{}, errors.New("chat_template_kwargs replaces the template, the messages or the tools")
		case slices.Contains(reservedVariables, name), name == "reasoning_effort" && v == nil:
		default:
			variables.Set(name, v)
		}
	}
	if e.template == nil {
		return input{}, errNoTemplate
	}
	variables.Set("add_generation_prompt", true).Set("documents", variables.At("documents"))
	c.special = c.special || e.specialInChats
	r := &sglangRenderer{template: e.template, decoder: &j.decoder, chat: c, variables: variables}
	in, err := j.renderWithMedia(c, &r.mediaLog, r.render)
	in.answerStart = r.answerStart
	return in, err
}

func (r *sglangRenderer) render(dst []byte) ([]byte, error) {
	messages := make(jinja.List, len(r.chat.messages))
	for i, item := range r.chat.messages {
		m, err := r.message(asDict(item))
		if err != nil {
			return dst, fmt.Errorf("messages[%d]: %w", i, err)
		}
		messages[i] = m
	}
	last := asDict(messages[len(messages)-1])
	if text, isText := last.At("content").(string); isText && last.At("role") == "assistant" {
		if r.chat.continueFinal {
			r.answerStart, messages = text, messages[:len(messages)-1]
		} else if last.At("reasoning_content") == nil {
			messages[len(messages)-1] = object("role", "user", "content", text)
		}
	}
	out, err := r.template.Render(dst, r.variables.Set("messages", messages).Set("tools", r.chat.tools), time.Now())
	if err == nil || r.chat.tools == nil {
		return out, err
	}
	// SGLang tries again with bare functions, which some templates expect.
	var functions jinja.List
	for _, tool := range asList(r.chat.tools) {
		functions = append(functions, asDict(tool).At("function"))
	}
	return r.template.Render(dst, r.variables.Set("tools", functions), time.Now())
}

func (r *sglangRenderer) message(given *jinja.Dict) (*jinja.Dict, error) {
	role, ok := given.At("role").(string)
	if !ok {
		return nil, errors.New("a message must be an object with a role")
	}
	role = strings.ToLower(role)
	content, thought, err := r.content(role, given.At("content"))
	if err != nil {
		return nil, err
	}
	reasoning := given.At("reasoning_content")
	if reasoning == nil && role == "assistant" {
		reasoning = given.At("reasoning")
	}
	m := r.decoder.NewDict(given.Len())
	if reasoning != nil && role != "user" {
		thought = nil
		m.Set("thinking", reasoning) // transformers adds this name
	} else if thought != nil {
		m.Set("thinking", thought)
	}
	m.Set("role", role)
	// Content that was rebuilt as parts comes after the other keys.
	comesLast := asList(given.At("content")) != nil && r.template.wantsParts
	if !comesLast {
		m.Set("content", content)
	}
	if role != "user" {
		if err := r.addDetails(m, given, reasoning); err != nil {
			return nil, err
		}
	}
	if thought != nil {
		m.Set("reasoning_content", thought)
	}
	return m.Set("content", content), nil
}

// addDetails copies the keys that every role but the user's may have.
func (r *sglangRenderer) addDetails(m, given *jinja.Dict, reasoning jinja.Value) error {
	setPresent(m, given, "tool_call_id", "name", "phase")
	if reasoning != nil {
		m.Set("reasoning_content", reasoning)
	}
	if calls, ok := given.At("tool_calls").(jinja.List); ok {
		rebuilt := make(jinja.List, len(calls))
		for i, item := range calls {
			call := asDict(item)
			function := asDict(call.At("function"))
			arguments := function.At("arguments")
			if text, ok := arguments.(string); ok {
				var err error
				arguments, err = r.decoder.DecodeString(text)
				if err != nil || asDict(arguments) == nil {
					return errors.New("a tool call's arguments must be a JSON object")
				}
			}
			function = object("name", function.At("name"), "arguments", arguments)
			rebuilt[i] = object("id", call.At("id"), "index", call.At("index"), "type", "function", "function", function)
		}
		m.Set("tool_calls", rebuilt)
	}
	if tools, ok := given.At("tools").(jinja.List); ok {
		rebuilt := make(jinja.List, len(tools))
		for i, tool := range tools {
			rebuilt[i] = sglangTool(asDict(tool))
		}
		m.Set("tools", rebuilt)
	}
	setPresent(m, given, "prefix")
	return nil
}

// content returns a string, or a list of parts for a template that wants them, and the text of any thinking parts.
func (r *sglangRenderer) content(role string, given jinja.Value) (content, thought jinja.Value, err error) {
	switch given.(type) {
	case nil:
		return "", nil, nil
	case string:
		return given, nil, nil
	case jinja.List:
	default:
		return nil, nil, errors.New("content must be a string or a list of parts")
	}
	parts, texts, onlyText := jinja.List{}, []string{}, true
	var thoughts joiner
	for _, item := range asList(given) {
		part := asDict(item)
		switch kind := kindOf(part); {
		case kind == "text":
			parts, texts = append(parts, textPart(part.At("text"))), append(texts, asString(part.At("text")))
		case kind == "thinking" || kind == "reasoning":
			thought = thoughts.join(asString(thought), asString(part.At("thinking")), asString(part.At("text")))
		case kind == "tool_reference":
			parts, onlyText = append(parts, object("type", kind, "name", part.At("name"))), false
		case modalities[kind] == "":
			return nil, nil, errors.New("a part has an unknown type")
		case r.marking:
			mark := r.note(part)
			parts, texts, onlyText = append(parts, textPart(mark)), append(texts, mark), false
		default:
			r.note(part)
			parts, onlyText = append(parts, object("type", modalities[kind])), false
		}
	}
	if r.template.wantsParts && (role != "tool" || !onlyText) {
		return parts, thought, nil
	}
	return strings.Join(texts, " "), thought, nil
}

// wantsPartsInSGLang reports whether SGLang hands a template content as a list of parts.
func wantsPartsInSGLang(t *jinja.Template) bool {
	mentions := func(word string) bool { return strings.Contains(t.Source(), word) }
	return slices.ContainsFunc([]string{"image", "audio", "video", "vision"}, mentions) || t.LoopsOverContentOf("message", "msg", "m")
}
