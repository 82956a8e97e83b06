package openai

import "slices"

// Endpoint is a route that engines serve and the router relays. Its value is the path.
// Any other than those below is one that the operator has opened.
type Endpoint string

// The relayed routes.
const (
	Chat           Endpoint = "/v1/chat/completions"
	Completions    Endpoint = "/v1/completions"
	Responses      Endpoint = "/v1/responses"
	Messages       Endpoint = "/v1/messages"
	CountTokens    Endpoint = "/v1/messages/count_tokens"
	Embeddings     Endpoint = "/v1/embeddings"
	Rerank         Endpoint = "/v1/rerank"
	Tokenize       Endpoint = "/tokenize"
	Detokenize     Endpoint = "/detokenize"
	Score          Endpoint = "/score"
	Classify       Endpoint = "/classify"
	Pooling        Endpoint = "/pooling"
	Transcriptions Endpoint = "/v1/audio/transcriptions"
	Translations   Endpoint = "/v1/audio/translations"
)

// Endpoints lists those that take JSON.
var Endpoints = []Endpoint{Chat, Completions, Responses, Messages, CountTokens, Embeddings, Rerank, Tokenize, Detokenize, Score, Classify, Pooling}

// Routes returns the endpoint at each path. Engines serve some under several.
func Routes() map[string]Endpoint {
	byPath := map[string]Endpoint{
		"/rerank": Rerank, "/v2/rerank": Rerank, "/v1/detokenize": Detokenize, "/v1/score": Score, "/v1/classify": Classify,
		string(Transcriptions): Transcriptions, string(Translations): Translations,
	}
	for _, endpoint := range Endpoints {
		byPath[string(endpoint)] = endpoint
	}
	return byPath
}

// RunsModel reports whether the endpoint costs prefill and fills the cache.
func (e Endpoint) RunsModel() bool { return e != CountTokens && e != Tokenize && e != Detokenize }

// Generates reports whether the endpoint decodes new tokens after a prompt of text.
func (e Endpoint) Generates() bool { return e.IsCompletion() || e == Responses || e == Messages }

// IsCompletion reports whether the endpoint is one of the two that take stream_options.
func (e Endpoint) IsCompletion() bool { return e == Chat || e == Completions }

// Pools reports whether the endpoint takes input or messages, and answers with numbers for each prompt.
func (e Endpoint) Pools() bool { return e == Embeddings || e == Classify || e == Pooling }

// TakesPairs reports whether the endpoint's prompts are a query with each of several documents.
func (e Endpoint) TakesPairs() bool { return e == Rerank || e == Score }

// IsAudio reports whether the endpoint takes a form with a recording.
func (e Endpoint) IsAudio() bool { return e == Transcriptions || e == Translations }

// IsPassed reports whether the operator has opened the endpoint, so that nothing is known of its fields or its answers.
func (e Endpoint) IsPassed() bool { return e != "" && !e.IsAudio() && !slices.Contains(Endpoints, e) }

// IsOpaque reports whether the router cannot tell the endpoint's prompt.
func (e Endpoint) IsOpaque() bool { return e.IsAudio() || e.IsPassed() }

// NeedsSalt reports whether a request's salt must reach the engine. No engine takes one with a recording.
func (e Endpoint) NeedsSalt() bool { return e.RunsModel() && !e.IsAudio() }

// IsAnthropic reports whether the endpoint belongs to Anthropic's API.
func (e Endpoint) IsAnthropic() bool { return e == Messages || e == CountTokens }
