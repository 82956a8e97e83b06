package prompt

import (
	"errors"

	"github.com/kvrouter/kvrouter/internal/jinja"
	"github.com/kvrouter/kvrouter/internal/openai"
)

// chat is a request in the shape of a chat completion, to which the other APIs are converted.
type chat struct {
	messages jinja.List
	tools    jinja.Value // a list as the template sees it, or nil

	variables     *jinja.Dict // chat_template_kwargs
	documents     jinja.Value
	effort        jinja.Value
	promptToReply bool // add_generation_prompt
	continueFinal bool

	special, approximate, detached bool // see input
}

func holdsChat(req *openai.Request) bool {
	switch req.Endpoint {
	case openai.Chat, openai.Responses, openai.Messages, openai.CountTokens:
		return true
	case openai.Tokenize, openai.Embeddings, openai.Classify, openai.Pooling:
		return req.Field("messages") != nil
	default:
		return false
	}
}

// readChat converts a request that holds a chat.
func (e *Encoder) readChat(j *job) (chat, error) {
	vllm, sglang := readVLLMChat, readSGLangChat
	switch j.req.Endpoint {
	case openai.Responses:
		vllm, sglang = readVLLMResponses, readSGLangResponses
	case openai.Messages, openai.CountTokens:
		vllm, sglang = readVLLMAnthropic, readSGLangAnthropic
	default:
	}
	if e.sglang {
		return sglang(e, j)
	}
	return vllm(e, j)
}

func readVLLMChat(_ *Encoder, j *job) (chat, error) {
	if jinja.Truth(j.field("chat_template")) {
		return chat{}, errors.New("the request brings its own chat template")
	}
	tools, err := chatTools(j.field("tools"))
	return chat{
		messages:      asList(j.field("messages")),
		tools:         tools,
		variables:     asDict(j.field("chat_template_kwargs")),
		documents:     j.field("documents"),
		effort:        j.field("reasoning_effort"),
		promptToReply: j.flag("add_generation_prompt", !j.req.Endpoint.Pools()),
		continueFinal: j.flag("continue_final_message", false),
		special:       j.flag("add_special_tokens", false),
	}, err
}
