package openai

// Endpoint is a route that engines serve and the router relays. Its value is the path.
type Endpoint string

// The relayed routes.
const (
	Chat        Endpoint = "/v1/chat/completions"
	Completions Endpoint = "/v1/completions"
	Responses   Endpoint = "/v1/responses"
	Messages    Endpoint = "/v1/messages"
	CountTokens Endpoint = "/v1/messages/count_tokens"
	Embeddings  Endpoint = "/v1/embeddings"
	Rerank      Endpoint = "/v1/rerank"
	Tokenize    Endpoint = "/tokenize"
)

// Endpoints lists them all.
var Endpoints = []Endpoint{Chat, Completions, Responses, Messages, CountTokens, Embeddings, Rerank, Tokenize}

// RunsModel reports whether the endpoint costs prefill and fills the cache.
func (e Endpoint) RunsModel() bool { return e != CountTokens && e != Tokenize }

// Generates reports whether the endpoint decodes new tokens.
func (e Endpoint) Generates() bool { return e.RunsModel() && e != Embeddings && e != Rerank }

// IsCompletion reports whether the endpoint is one of the two that take stream_options.
func (e Endpoint) IsCompletion() bool { return e == Chat || e == Completions }

func (e Endpoint) isAnthropic() bool { return e == Messages || e == CountTokens }
