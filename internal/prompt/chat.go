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

// chatReader returns what converts the request, or nil if it holds no conversation.
func chatReader(req *openai.Request) func(*Encoder, *job) (chat, error) {
	switch req.Endpoint {
	case openai.Chat:
		return readChat
	case openai.Responses:
		return readResponses
	case openai.Messages, openai.CountTokens:
		return readAnthropic
	case openai.Tokenize, openai.Embeddings:
		if req.Field("messages") != nil {
			return readChat
		}
	default:
	}
	return nil
}

func readChat(_ *Encoder, j *job) (chat, error) {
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
		promptToReply: j.flag("add_generation_prompt", j.req.Endpoint != openai.Embeddings),
		continueFinal: j.flag("continue_final_message", false),
		special:       j.flag("add_special_tokens", false),
	}, err
}
