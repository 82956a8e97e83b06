package sim

import (
	"cmp"
	"encoding/base64"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim/core"
)

const (
	defaultDimensions = 64
	maxDimensions     = 4096
)

// pool prefills prompts and generates nothing.
func pool(p *process, w *reply, r *request, prompts [][]uint32) (*job, error) {
	j, err := newJob(p, r)
	if err != nil {
		return nil, err
	}
	j.sampling = sampling{n: 1, maxTokens: 1}
	for _, tokens := range prompts {
		if err := j.addPrompt(core.Prompt{Tokens: tokens}, true); err != nil {
			return nil, err
		}
	}
	return j, j.run(w)
}

// embed is a unit vector that sums a fixed direction for each token, so texts
// that share words lie close together.
func embed(tokens []uint32, dimensions int) []float32 {
	vector := make([]float32, dimensions)
	var source rand.PCG
	for _, token := range tokens {
		source.Seed(uint64(token), 0)
		for range 4 {
			draw := source.Uint64()
			vector[draw%uint64(dimensions)] += float32(int8(draw>>56)) + 0.5
		}
	}
	length := float32(math.Sqrt(float64(dot(vector, vector))))
	for i := range vector {
		vector[i] /= cmp.Or(length, 1)
	}
	return vector
}

func dot(a, b []float32) (sum float32) {
	for i := range a {
		sum += a[i] * b[i]
	}
	return sum
}

func embeddings(p *process, w *reply, r *request) error {
	dimensions := defaultDimensions
	if r.fields.read("dimensions", &dimensions) != nil || dimensions < 1 || dimensions > maxDimensions {
		return invalid("dimensions", "dimensions must be from 1 to %d.", maxDimensions)
	}
	prompts, err := p.prompts.encodeTexts(r.fields, "input")
	if err != nil {
		return err
	}
	j, err := pool(p, w, r, prompts)
	if err != nil {
		return err
	}
	return replyList(w, j, "embd-", func(i int) object {
		var vector any = embed(prompts[i], dimensions)
		if r.fields.text("encoding_format") == "base64" {
			packed, _ := binary.Append(nil, binary.LittleEndian, vector)
			vector = base64.StdEncoding.EncodeToString(packed)
		}
		return object{"object": "embedding", "embedding": vector}
	})
}

func pooledUsage(j *job) object {
	total := j.usage().prompt
	return object{"prompt_tokens": total, "total_tokens": total, "completion_tokens": 0, "prompt_tokens_details": nil}
}

// replyList answers with an item for each of a job's prompts.
func replyList(w *reply, j *job, idPrefix string, item func(index int) object) error {
	data := make([]object, len(j.choices))
	for i := range data {
		data[i] = item(i)
		data[i]["index"] = i
	}
	return w.json(object{
		"id": newID(idPrefix), "object": "list", "created": time.Now().Unix(), "model": j.model, "data": data, "usage": pooledUsage(j),
	})
}

// poolInput runs a request's input, or its messages.
func poolInput(p *process, w *reply, r *request, endpoint openai.Endpoint) (*job, error) {
	if r.fields.has("messages") && p.config.Engine != SGLang {
		chat, err := p.prompts.encodeChat(endpoint, r.fields)
		if err != nil {
			return nil, err
		}
		return pool(p, w, r, [][]uint32{chat.Tokens})
	}
	prompts, err := p.prompts.encodeTexts(r.fields, "input")
	if err != nil {
		return nil, err
	}
	return pool(p, w, r, prompts)
}

func pooling(p *process, w *reply, r *request) error {
	j, err := poolInput(p, w, r, openai.Pooling)
	if err != nil {
		return err
	}
	return replyList(w, j, "pool-", func(i int) object {
		return object{"object": "pooling", "data": embed(j.choices[i].promptTokens(), defaultDimensions)}
	})
}

func classify(p *process, w *reply, r *request) error {
	ignoreSGLangScope(p, r)
	j, err := poolInput(p, w, r, openai.Classify)
	if err != nil {
		return err
	}
	return replyList(w, j, "classify-", func(i int) object {
		first, label := math.Abs(float64(embed(j.choices[i].promptTokens(), 2)[0])), "LABEL_0"
		if first < 0.5 {
			label = "LABEL_1"
		}
		return object{"label": label, "probs": []float64{first, 1 - first}, "num_classes": 2}
	})
}

// sglangReward is SGLang's own /classify, which takes text and is not the API of /v1/classify.
func sglangReward(p *process, w *reply, r *request) error {
	ignoreSGLangScope(p, r)
	text := r.fields.text("text")
	if text == "" {
		return invalid("", "Either text, input_ids, or image should be provided")
	}
	tokens := p.prompts.encodeText(text)
	if _, err := pool(p, w, r, [][]uint32{tokens}); err != nil {
		return err
	}
	return w.json(object{"embedding": embed(tokens, 2), "meta_info": object{"id": newID(""), "prompt_tokens": len(tokens)}})
}
