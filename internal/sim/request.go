package sim

import (
	"bytes"
	"cmp"
	"net/http"
	"slices"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

const maxBodyBytes = 128 << 20

// request is what a client has sent.
type request struct {
	*http.Request
	fields fields // of a POST's body
	leg    leg
}

// readBody also adds the request to the worker's record.
func (r *request) readBody(to *record) ([]byte, error) {
	body := bytes.NewBuffer(make([]byte, 0, min(max(r.ContentLength, 0), 1<<20)+bytes.MinRead))
	if _, err := body.ReadFrom(http.MaxBytesReader(nil, r.Body, maxBodyBytes)); err != nil {
		return nil, invalid("", "The body could not be read: %v", err)
	}
	to.add(Request{Path: r.URL.Path, Header: r.Header, Body: body.Bytes()})
	return body.Bytes(), nil
}

func (r *request) streamed() bool { return string(r.fields["stream"]) == "true" }

// await waits for a signal, unless the client leaves first.
func (r *request) await(signal <-chan struct{}) error {
	select {
	case <-signal:
		return nil
	case <-r.Context().Done():
		return r.Context().Err()
	}
}

// pythonJSON reads as the engines do: the last of repeated names wins.
var pythonJSON = json.JoinOptions(jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))

// fields is a JSON object whose members are not yet decoded.
type fields map[string]jsontext.Value

func (f fields) has(name string) bool { return len(f[name]) > 0 && f[name].Kind() != 'n' }

// read decodes members, given as pairs of a name and a pointer. It leaves alone
// those that are absent or null.
func (f fields) read(pairs ...any) error {
	for pair := range slices.Chunk(pairs, 2) {
		if name, _ := pair[0].(string); f.has(name) && json.Unmarshal(f[name], pair[1], pythonJSON) != nil {
			return invalid(name, "Input should be valid for the field '%s'.", name)
		}
	}
	return nil
}

// text returns a member if it is a string.
func (f fields) text(name string) (text string) {
	_ = f.read(name, &text)
	return text
}

// texts reads a member that is a string or a list of them.
func (f fields) texts(name string) (list []string) {
	if text := f.text(name); text != "" {
		return []string{text}
	}
	_ = f.read(name, &list)
	return list
}

// only returns those of the named members that exist.
func (f fields) only(names ...string) fields {
	kept := fields{}
	for _, name := range names {
		if f.has(name) {
			kept[name] = f[name]
		}
	}
	return kept
}

const maxChoices = 4096

// sampling is what a request says about its output.
type sampling struct {
	n           int
	maxTokens   int // 0 if the client set no limit
	stream      bool
	streamUsage bool
	tokenIDs    bool
	skipCache   bool
}

func (r *request) sampling(engine string) (sampling, error) {
	s := sampling{n: 1}
	var options fields
	var echo bool
	err := r.fields.read("n", &s.n, "stream", &s.stream, "stream_options", &options, "return_token_ids", &s.tokenIDs, "echo", &echo)
	if err = cmp.Or(err, options.read("include_usage", &s.streamUsage)); err != nil {
		return s, err
	}
	for _, name := range []string{"max_tokens", "max_completion_tokens", "max_output_tokens"} {
		if r.fields.has(name) && (r.fields.read(name, &s.maxTokens) != nil || s.maxTokens < 1) {
			return s, invalid(name, "%s must be a whole number of at least 1.", name)
		}
	}
	switch {
	case s.n < 1 || s.n > maxChoices:
		return s, invalid("n", "n must be from 1 to %d, got %d.", maxChoices, s.n)
	case len(options) > 0 && !s.stream:
		return s, invalid("stream_options", "Stream options can only be defined when `stream=True`.")
	}
	// Log probabilities of the prompt need all of it computed.
	s.skipCache = engine == VLLM &&
		(r.fields.has("prompt_logprobs") || echo && (r.fields.has("logprobs") || r.fields.has("messages")))
	return s, nil
}
