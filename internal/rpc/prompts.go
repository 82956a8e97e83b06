package rpc

import (
	"bytes"
	"cmp"
	"net/http"
	"regexp"
	"slices"
	"unsafe"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/openai"
)

// promptRequest is what QueryRequest and ReserveRequest share.
type promptRequest interface {
	GetModel() string
	GetCacheSalt() string
	GetWorkerIds() []string
	GetTokenIds() []uint32
	GetPrompt() string
	GetRequestJson() string
	GetTenant() string
	GetEndpoint() string
	GetSessionId() string
}

// admit returns a scheduler's call. Until it has an attempt, it holds nothing.
func (s *Service) admit(in promptRequest) (*call.Call, error) {
	request, err := s.readRequest(in)
	if err != nil {
		return nil, err
	}
	tenant, err := s.Gate.Tenants.Named(in.GetTenant())
	if err != nil {
		return nil, err
	}
	c := s.Gate.Begin(call.Scheduler, "", "")
	c.SetTenant(tenant)
	if session := in.GetSessionId(); session != "" {
		if tenant != nil { // as the client port does
			session = tenant.Scope(session)
		}
		request.Header = http.Header{"X-Session-Id": {session}}
	}
	return c, c.Admit(request)
}

func (s *Service) readRequest(in promptRequest) (call.Request, error) {
	request := call.Request{Model: in.GetModel(), Salt: in.GetCacheSalt(), TokenIDs: in.GetTokenIds(), Workers: in.GetWorkerIds()}
	var err error
	switch {
	case min(len(in.GetTokenIds()), 1)+min(len(in.GetPrompt()), 1)+min(len(in.GetRequestJson()), 1) != 1:
		return request, apierror.Invalid("", "give exactly one of token_ids, prompt and request_json")
	case len(request.Salt) > openai.MaxSaltBytes:
		return request, apierror.Invalid("cache_salt", "cache_salt is longer than %d bytes", openai.MaxSaltBytes)
	case len(request.Model) > openai.MaxModelBytes:
		return request, apierror.Invalid("model", "model is longer than %d bytes", openai.MaxModelBytes)
	case len(request.Workers) > maxWorkerIDs:
		return request, apierror.Invalid("worker_ids", "worker_ids has more than %d entries", maxWorkerIDs)
	case in.GetPrompt() != "":
		request.Body, err = promptBody(in.GetPrompt(), int(s.maxListBytes()/16))
	case in.GetRequestJson() != "":
		text := in.GetRequestJson() // a body is only ever read, and a copy would not fit the memory budget
		request.Body, err = parseBody(openai.Endpoint(in.GetEndpoint()), unsafe.Slice(unsafe.StringData(text), len(text)))
	}
	return request, err
}

// promptBody makes a completion's body with one copy of the text. Escapes can make that six times
// as long, so it stops at maxBytes, and the rest is not counted.
func promptBody(text string, maxBytes int) (*openai.Request, error) {
	text = text[:min(len(text), maxBytes)]
	data := append(make([]byte, 0, len(text)+len(text)/8+16), `{"prompt":`...)
	data, _ = jsontext.AppendQuote(data, text) // it replaces a character that was cut
	return openai.Parse(openai.Completions, append(data, '}'))
}

// parseBody tells the endpoint from the body's own members, unless it is given.
func parseBody(endpoint openai.Endpoint, data []byte) (*openai.Request, error) {
	if endpoint != "" && !slices.Contains(openai.Endpoints, endpoint) {
		return nil, apierror.Invalid("endpoint", "endpoint must be one of %v", openai.Endpoints)
	}
	body, err := openai.Parse(cmp.Or(endpoint, openai.Chat), data)
	switch {
	case err != nil:
		return nil, apierror.Invalid("request_json", "request_json: %v", err)
	case endpoint != "":
		return body, nil
	case body.Field("messages") != nil:
		if !isAnthropic(body) {
			return body, nil
		}
		endpoint = openai.Messages
	case body.Field("prompt") != nil:
		endpoint = openai.Completions
	case body.Field("input") != nil:
		endpoint = openai.Responses
	default:
		return nil, apierror.Invalid("request_json", "request_json must have messages, prompt or input")
	}
	return parseBody(endpoint, data) // each endpoint has its own members for limits and choices
}

// These cannot match inside a string, where quotes are escaped.
var (
	anthropicBlock = regexp.MustCompile(`"type"\s*:\s*"(tool_use|tool_result|image|redacted_thinking)"`)
	anthropicTool  = regexp.MustCompile(`"input_schema"\s*:`)
)

// isAnthropic looks for what only a body for /v1/messages has. One with none of it reads nearly alike on both routes.
func isAnthropic(body *openai.Request) bool {
	for _, name := range []string{"system", "stop_sequences", "output_config"} {
		if body.Field(name) != nil {
			return true
		}
	}
	tools := body.Field("tools")
	if len(tools) > 0 {
		return anthropicTool.Match(tools) && !bytes.Contains(tools, []byte(`"function"`))
	}
	messages := body.Field("messages")
	return anthropicBlock.Match(messages) || bytes.Contains(messages, []byte(`"signature":`))
}
