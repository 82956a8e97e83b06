package sim

import (
	"crypto/subtle"
	"errors"
	"net/http"
	"strings"

	"github.com/go-json-experiment/json"
)

// A handler serves one route.
type handler func(p *process, w *reply, r *request) error

func (p *process) routes() http.Handler {
	routes := map[string]handler{
		"GET /health":                    health,
		"GET /v1/models":                 asJSON((*process).models),
		"POST /v1/chat/completions":      inference(chat),
		"POST /v1/completions":           inference(completions),
		"POST /v1/responses":             inference(createResponse),
		"GET /v1/responses/{id}":         getResponse,
		"POST /v1/messages":              inference(messages),
		"POST /v1/messages/count_tokens": withBody(countTokens),
		"POST /v1/embeddings":            inference(embeddings),
		"POST /v1/rerank":                inference(rerank),
		"POST /v2/rerank":                inference(rerank),
		"POST /rerank":                   inference(rerank),
		"POST " + transferPath:           serveTransfer,
		"POST /fault":                    withBody(setFault),
		"POST /tokenize":                 withBody(tokenize),
	}
	mux := http.NewServeMux()
	mux.Handle("/", p.serve(func(*process, *reply, *request) error { return errNoRoute }))
	for _, table := range []map[string]handler{routes, engineRoutes[p.config.Engine]} {
		for pattern, handle := range table {
			_, path, _ := strings.Cut(pattern, " ")
			mux.Handle(pattern, p.serve(handle))
			mux.Handle(path, p.serve(func(*process, *reply, *request) error { return errWrongMethod }))
		}
	}
	return mux
}

var engineRoutes = map[string]map[string]handler{
	VLLM: {
		"GET /version":                     asJSON((*process).version),
		"GET /metrics":                     asMetrics((*process).vllmMetrics),
		"POST /detokenize":                 withBody(detokenize),
		"POST /score":                      inference(vllmScore),
		"POST /v1/score":                   inference(vllmScore),
		"POST /classify":                   inference(classify),
		"POST /pooling":                    inference(pooling),
		"POST /v1/audio/transcriptions":    withForm(withFaults(transcribe)),
		"POST /v1/audio/translations":      withForm(withFaults(transcribe)),
		"GET /kv_event_sources":            asJSON((*process).eventSources),
		"POST /reset_prefix_cache":         asJSON((*process).resetPrefixCache),
		"POST /v1/chat/completions/render": withBody(renderChat),
		"POST /v1/completions/render":      withBody(renderCompletions),
		"POST /v1/load_lora_adapter":       withBody(vllmLoad),
		"POST /v1/unload_lora_adapter":     withBody(vllmUnload),
	},
	SGLang: {
		"GET /health_generate":          health,
		"GET /metrics":                  asMetrics((*process).sglangMetrics),
		"GET /server_info":              asJSON((*process).sglangInfo),
		"GET /get_server_info":          asJSON((*process).sglangInfo),
		"GET /v1/loads":                 asJSON((*process).sglangLoads),
		"GET /model_info":               asJSON((*process).sglangModelInfo),
		"POST /flush_cache":             flushCache,
		"POST /detokenize":              withBody(detokenize),
		"POST /v1/detokenize":           withBody(detokenize),
		"POST /v1/score":                inference(sglangScore),
		"POST /classify":                inference(sglangReward),
		"POST /v1/classify":             inference(classify),
		"POST /v1/audio/transcriptions": withForm(withFaults(transcribe)),
		"POST /v1/tokenize":             withBody(tokenize),
		"POST /load_lora_adapter":       withBody(sglangLoad),
		"POST /unload_lora_adapter":     withBody(sglangUnload),
	},
	TRTLLM: {
		"GET /version":                     asJSON((*process).version),
		"GET /metrics":                     func(_ *process, w *reply, _ *request) error { return w.json([]object{}) },
		"GET /prometheus/metrics":          asMetrics((*process).trtMetrics),
		"GET /server_info":                 asJSON((*process).trtInfo),
		"POST /kv_cache_events":            pollEvents,
		"POST /v1/chat/completions/render": withBody(renderChat),
		"POST /v1/completions/render":      withBody(renderCompletions),
	},
}

func (p *process) serve(handle handler) http.HandlerFunc {
	return func(writer http.ResponseWriter, received *http.Request) {
		p.handlers.RLock()
		defer p.handlers.RUnlock()
		w, r := &reply{ResponseWriter: writer}, &request{Request: received}
		err := errUnauthorized
		if authorized(&p.config, r) {
			err = handle(p, w, r)
		}
		refused, isRefusal := errors.AsType[*refusal](err)
		switch { // nothing is left to do for a client that has gone
		case errors.Is(err, errTransfer) && r.streamed():
			_ = sendErrorEvent(w, r)
		case isRefusal:
			_ = w.send(refused.status, "application/json", marshal(refused.body(p.config.Engine, r.URL.Path)))
		case err != nil: // the connection must not end as if all were well
			panic(http.ErrAbortHandler)
		}
	}
}

// authorized follows the engines: vLLM guards only its versioned routes.
func authorized(config *Config, r *request) bool {
	path := r.URL.Path
	guarded := strings.HasPrefix(path, "/v1/") || strings.HasPrefix(path, "/v2/")
	if config.Engine == SGLang {
		guarded = !strings.HasPrefix(path, "/health") && path != "/metrics"
	}
	return config.APIKey == "" || !guarded ||
		subtle.ConstantTimeCompare([]byte(r.Header.Get("Authorization")), []byte("Bearer "+config.APIKey)) == 1
}

// asJSON serves a route that needs nothing of its request.
func asJSON(answer func(*process) object) handler {
	return func(p *process, w *reply, _ *request) error { return w.json(answer(p)) }
}

// withBody reads a request's JSON into its fields.
func withBody(handle handler) handler {
	return func(p *process, w *reply, r *request) error {
		body, err := r.readBody(&p.record)
		if err != nil {
			return err
		}
		if json.Unmarshal(body, &r.fields, pythonJSON) != nil || r.fields == nil {
			return invalid("", "JSON decode error: the body must be a JSON object")
		}
		return handle(p, w, r)
	}
}

// inference wraps a route that runs the model on a JSON body.
func inference(handle handler) handler { return withBody(withFaults(withLeg(handle))) }
