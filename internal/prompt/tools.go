package prompt

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/kvrouter/kvrouter/internal/jinja"
	"github.com/kvrouter/kvrouter/internal/openai"
)

var errBadTools = errors.New("tools must be a list of named functions")

// chatTools returns a chat's tools as vLLM shows them to the template, or nil.
func chatTools(given jinja.Value) (jinja.Value, error) {
	if given == nil {
		return nil, nil
	}
	list, ok := given.(jinja.List)
	if !ok {
		return nil, errBadTools
	}
	tools := make(jinja.List, len(list))
	for i, item := range list {
		tool := asDict(item)
		function := asDict(tool.At("function"))
		if asString(function.At("name")) == "" {
			return nil, errBadTools
		}
		if function.At("defer_loading") == nil {
			setPresent(function, tool, "defer_loading")
		}
		tools[i] = setPresent(functionTool(function, function.At("parameters")), tool, "defer_loading")
	}
	return tools, nil
}

// functionTool rebuilds a tool as vLLM does: known keys only, in its own order.
func functionTool(from *jinja.Dict, parameters jinja.Value) *jinja.Dict {
	function := object("name", from.At("name"), "description", from.At("description"), "parameters", parameters)
	return object("type", "function", "function", setPresent(function, from, "strict", "defer_loading"))
}

func functionCall(id jinja.Value, name string, arguments jinja.Value) *jinja.Dict {
	return object("id", id, "type", "function", "function", object("name", name, "arguments", arguments))
}

// toolCalls rebuilds calls in the order of the OpenAI package's types, with their arguments parsed.
func (w *rewriter) toolCalls(given jinja.Value) (jinja.List, error) {
	calls := make(jinja.List, len(asList(given)))
	if len(calls) == 0 {
		return nil, errors.New("tool_calls must be a list")
	}
	for i, item := range asList(given) {
		call := asDict(item)
		function := asDict(call.At("function"))
		if function == nil || cmp.Or(asString(call.At("type")), "function") != "function" {
			return nil, errors.New("a tool call must be a function's")
		}
		arguments := function.At("arguments")
		if text, ok := arguments.(string); ok {
			var err error
			if arguments, err = w.decoder.DecodeString(text); err != nil && !errors.Is(err, jinja.ErrInvalidJSON) {
				return nil, fmt.Errorf("a tool call's arguments: %w", err)
			}
		}
		if asDict(arguments) == nil {
			arguments = &jinja.Dict{}
		}
		if w.endpoint == openai.Responses { // these calls are made after validation, which orders the others
			function = inOrder(function, "name", "arguments")
		} else {
			function = inOrder(function, "arguments", "name")
		}
		function.Set("arguments", arguments)
		calls[i] = inOrder(call, "id", "function", "type").Set("function", function)
	}
	return calls, nil
}

// inOrder returns a copy of d with the given keys first.
func inOrder(d *jinja.Dict, keys ...string) *jinja.Dict {
	ordered := setPresent(jinja.NewDict(d.Len()), d, keys...)
	for key, v := range d.All() {
		ordered.Set(key, v)
	}
	return ordered
}
