package sim

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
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

// readForm puts a form's text into the call's fields, and returns its file. The last part of a name wins.
func readForm(c *call) ([]byte, error) {
	body, err := io.ReadAll(http.MaxBytesReader(c.w, c.r.Body, maxBodyBytes))
	if err != nil {
		return nil, invalid("", "The body could not be read: %v", err)
	}
	c.record.add(Request{Path: c.r.URL.Path, Header: c.r.Header, Body: body})
	c.r.Body = io.NopCloser(bytes.NewReader(body))
	if c.r.ParseMultipartForm(maxBodyBytes) != nil {
		return nil, invalid("", "There was an error parsing the body")
	}
	c.fields = fields{}
	if values := c.r.MultipartForm.Value["model"]; len(values) > 0 {
		c.fields["model"] = marshal(values[len(values)-1])
	}
	c.fields["stream"] = marshal(strings.EqualFold(c.r.PostFormValue("stream"), "true"))
	file, _, err := c.r.FormFile("file")
	if err != nil {
		return nil, invalid("file", "Field required: file")
	}
	defer file.Close()
	return io.ReadAll(file)
}

// transcribe serves both audio routes. Like the engines, it takes no salt.
func transcribe(c *call) error {
	recording, err := readForm(c)
	if err != nil {
		return err
	}
	c.record.received.Add(1)
	if serve, err := misbehave(c); !serve {
		return err
	}
	ignoreSGLangScope(c)
	j, err := c.newJob()
	if err != nil {
		return err
	}
	seconds := (len(recording) + audioBytesPerSecond - 1) / audioBytesPerSecond
	digest, length := sha256.Sum256(recording), min(seconds, 30)*audioTokensPerSecond
	prompt := core.Prompt{
		Tokens: slices.Repeat([]uint32{uint32(c.encoder.Tokenizer().VocabSize())}, length),
		Media:  []core.Media{{ID: fmt.Sprintf("%x", digest), Length: length}},
	}
	if err := c.addPrompt(j, prompt, false); err != nil {
		return err
	}
	kind := strings.TrimSuffix(strings.TrimPrefix(c.r.URL.Path, "/v1/audio/"), "s")
	chunk := object{"id": newID("trsc-"), "object": kind + ".chunk", "created": time.Now().Unix(), "model": j.model}
	j.onToken = func(ch *choice, position int) {
		choice := object{"delta": object{"content": ch.pieces[position]}}
		if position == len(ch.pieces)-1 {
			choice["finish_reason"] = "stop"
		}
		chunk["choices"] = []object{choice}
		c.out = fmt.Appendf(c.out, "data: %s\n\n", marshal(chunk))
	}
	if err := c.run(j); err != nil {
		return err
	}
	if j.stream {
		c.out = append(c.out, "data: [DONE]\n\n"...)
		return c.endStream()
	}
	answer := object{"text": j.choices[0].text()}
	if kind == "transcription" {
		answer["usage"] = object{"type": "duration", "seconds": seconds}
	}
	return c.reply(answer)
}
