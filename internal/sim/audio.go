package sim

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/kvrouter/kvrouter/internal/sim/core"
)

// Every recording is taken for 16-bit mono at 16 kHz.
const (
	audioBytesPerSecond  = 32_000
	audioTokensPerSecond = 25
)

// withForm reads a form's text into the request's fields. The last part of a name wins.
func withForm(handle handler) handler {
	return func(p *process, w *reply, r *request) error {
		body, err := r.readBody(&p.record)
		if err != nil {
			return err
		}
		r.Body = io.NopCloser(bytes.NewReader(body))
		if r.ParseMultipartForm(maxBodyBytes) != nil {
			return invalid("", "There was an error parsing the body")
		}
		if len(r.MultipartForm.File["file"]) == 0 {
			return invalid("file", "Field required: file")
		}
		r.fields = fields{"stream": marshal(strings.EqualFold(r.PostFormValue("stream"), "true"))}
		if values := r.MultipartForm.Value["model"]; len(values) > 0 {
			r.fields["model"] = marshal(values[len(values)-1])
		}
		return handle(p, w, r)
	}
}

// transcribe serves both audio routes. Like the engines, it takes no salt.
func transcribe(p *process, w *reply, r *request) error {
	file, _, err := r.FormFile("file")
	if err != nil {
		return err
	}
	defer file.Close()
	recording, err := io.ReadAll(file)
	if err != nil {
		return err
	}
	ignoreSGLangScope(p, r)
	j, err := newJob(p, r)
	if err != nil {
		return err
	}
	seconds := (len(recording) + audioBytesPerSecond - 1) / audioBytesPerSecond
	digest, length := sha256.Sum256(recording), min(seconds, 30)*audioTokensPerSecond
	prompt := core.Prompt{
		Tokens: slices.Repeat([]uint32{uint32(p.prompts.encoder.Tokenizer().VocabSize())}, length),
		Media:  []core.Media{{ID: fmt.Sprintf("%x", digest), Length: length}},
	}
	if err := j.addPrompt(prompt, false); err != nil {
		return err
	}
	kind := strings.TrimSuffix(strings.TrimPrefix(r.URL.Path, "/v1/audio/"), "s")
	chunk := object{"id": newID("trsc-"), "object": kind + ".chunk", "created": time.Now().Unix(), "model": j.model}
	j.onToken = func(ch *choice, position int) {
		choice := object{"delta": object{"content": ch.pieces[position]}}
		if position == len(ch.pieces)-1 {
			choice["finish_reason"] = "stop"
		}
		chunk["choices"] = []object{choice}
		w.events = fmt.Appendf(w.events, "data: %s\n\n", marshal(chunk))
	}
	if err := j.run(w); err != nil {
		return err
	}
	if j.stream {
		w.events = append(w.events, "data: [DONE]\n\n"...)
		return w.writeEvents()
	}
	answer := object{"text": j.choices[0].text()}
	if kind == "transcription" {
		answer["usage"] = object{"type": "duration", "seconds": seconds}
	}
	return w.json(answer)
}
