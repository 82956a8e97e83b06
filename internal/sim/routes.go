package sim

import (
	"bytes"
	"crypto/subtle"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

const maxBodyBytes = 128 << 20

// object is a JSON object on its way out.
type object = map[string]any

// call is one HTTP request on its way through a process.
type call struct {
	*process
	w      http.ResponseWriter
	r      *http.Request
	fields fields // of a POST's body
	out    []byte // stream events that are not yet written
	leg    leg
}

type handler func(*call) error

func (p *process) routes() http.Handler {
	routes := map[string]handler{
		"GET /health":                    (*call).health,
		"GET /v1/models":                 asJSON((*process).models),
		"POST /v1/chat/completions":      inference((*call).chat),
		"POST /v1/completions":           inference((*call).completions),
		"POST /v1/responses":             inference((*call).createResponse),
		"GET /v1/responses/{id}":         (*call).getResponse,
		"POST /v1/messages":              inference((*call).messages),
		"POST /v1/messages/count_tokens": withBody((*call).countTokens),
		"POST /v1/embeddings":            inference((*call).embeddings),
		"POST /v1/rerank":                inference((*call).rerank),
		"POST /v2/rerank":                inference((*call).rerank),
		"POST /rerank":                   inference((*call).rerank),
		"POST " + transferPath:           serveTransfer,
		"POST /fault":                    withBody(setFault),
		"POST /tokenize":                 withBody((*call).tokenize),
	}
	mux := http.NewServeMux()
	mux.Handle("/", p.serve(func(*call) error { return errNoRoute }))
	for _, table := range []map[string]handler{routes, engineRoutes[p.config.Engine]} {
		for pattern, handle := range table {
			_, path, _ := strings.Cut(pattern, " ")
			mux.Handle(pattern, p.serve(handle))
			mux.Handle(path, p.serve(func(*call) error { return errWrongMethod }))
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
		"POST /v1/audio/transcriptions":    transcribe,
		"POST /v1/audio/translations":      transcribe,
		"GET /kv_event_sources":            asJSON((*process).eventSources),
		"POST /reset_prefix_cache":         asJSON((*process).resetPrefixCache),
		"POST /v1/chat/completions/render": withBody((*call).renderChat),
		"POST /v1/completions/render":      withBody((*call).renderCompletions),
		"POST /v1/load_lora_adapter":       withBody((*call).vllmLoad),
		"POST /v1/unload_lora_adapter":     withBody((*call).vllmUnload),
	},
	SGLang: {
		"GET /health_generate":          (*call).health,
		"GET /metrics":                  asMetrics((*process).sglangMetrics),
		"GET /server_info":              asJSON((*process).sglangInfo),
		"GET /get_server_info":          asJSON((*process).sglangInfo),
		"GET /v1/loads":                 asJSON((*process).sglangLoads),
		"GET /model_info":               asJSON((*process).sglangModelInfo),
		"POST /flush_cache":             (*call).flushCache,
		"POST /detokenize":              withBody(detokenize),
		"POST /v1/detokenize":           withBody(detokenize),
		"POST /v1/score":                inference(sglangScore),
		"POST /classify":                inference(sglangReward),
		"POST /v1/classify":             inference(classify),
		"POST /v1/audio/transcriptions": transcribe,
		"POST /v1/tokenize":             withBody((*call).tokenize),
		"POST /load_lora_adapter":       withBody((*call).sglangLoad),
		"POST /unload_lora_adapter":     withBody((*call).sglangUnload),
	},
	TRTLLM: {
		"GET /version":                     asJSON((*process).version),
		"GET /metrics":                     func(c *call) error { return c.reply([]object{}) },
		"GET /prometheus/metrics":          asMetrics((*process).trtMetrics),
		"GET /server_info":                 asJSON((*process).trtInfo),
		"POST /kv_cache_events":            (*call).pollEvents,
		"POST /v1/chat/completions/render": withBody((*call).renderChat),
		"POST /v1/completions/render":      withBody((*call).renderCompletions),
	},
}

func (p *process) serve(handle handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		p.handlers.RLock()
		defer p.handlers.RUnlock()
		c := &call{process: p, w: w, r: r}
		err := errUnauthorized
		if c.authorized() {
			err = handle(c)
		}
		var refused *refusal
		switch {
		case errors.Is(err, errTransfer) && string(c.fields["stream"]) == "true":
			_ = sendErrorEvent(c) // nothing is left to do for a client that has gone
		case errors.As(err, &refused):
			c.refuse(refused)
		case err != nil: // the connection must not end as if all were well
			panic(http.ErrAbortHandler)
		}
	}
}

// authorized follows the engines: vLLM guards only its versioned routes.
func (c *call) authorized() bool {
	path := c.r.URL.Path
	guarded := strings.HasPrefix(path, "/v1/") || strings.HasPrefix(path, "/v2/")
	if c.config.Engine == SGLang {
		guarded = !strings.HasPrefix(path, "/health") && path != "/metrics"
	}
	return c.config.APIKey == "" || !guarded ||
		subtle.ConstantTimeCompare([]byte(c.r.Header.Get("Authorization")), []byte("Bearer "+c.config.APIKey)) == 1
}

// pythonJSON reads as the engines do: the last of repeated names wins.
var pythonJSON = json.JoinOptions(jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))

// asJSON serves a route that needs nothing of its request.
func asJSON(answer func(*process) object) handler {
	return func(c *call) error { return c.reply(answer(c.process)) }
}

func withBody(handle handler) handler {
	return func(c *call) error {
		body := bytes.NewBuffer(make([]byte, 0, min(max(c.r.ContentLength, 0), 1<<20)+bytes.MinRead))
		if _, err := body.ReadFrom(http.MaxBytesReader(c.w, c.r.Body, maxBodyBytes)); err != nil {
			return invalid("", "The body could not be read: %v", err)
		}
		c.record.add(Request{Path: c.r.URL.Path, Header: c.r.Header, Body: body.Bytes()})
		if json.Unmarshal(body.Bytes(), &c.fields, pythonJSON) != nil || c.fields == nil {
			return invalid("", "JSON decode error: the body must be a JSON object")
		}
		return handle(c)
	}
}

// inference wraps a route that runs the model.
func inference(handle handler) handler {
	return withBody(func(c *call) error {
		c.record.received.Add(1)
		if serve, err := misbehave(c); !serve {
			return err
		}
		return c.leg.serve(c, handle)
	})
}

func orNull(text string) any {
	if text == "" {
		return nil
	}
	return text
}

// marshal is for values that are built here, and so always encode.
func marshal(value any) []byte {
	data, _ := json.Marshal(value, pythonJSON, json.Deterministic(true))
	return data
}

func (c *call) reply(value any) error {
	return c.send(http.StatusOK, "application/json", marshal(value))
}

func (c *call) send(status int, contentType string, body []byte) error {
	if c.leg.amend != nil {
		body = c.leg.amend(body)
	}
	c.w.Header().Set("Content-Type", contentType)
	c.w.Header().Set("Content-Length", fmt.Sprint(len(body)))
	c.w.WriteHeader(status)
	_, err := c.w.Write(body)
	return err
}

func newID(prefix string) string { return fmt.Sprintf("%s%016x", prefix, rand.Uint64()) }
