package sim

import (
	"cmp"
	"encoding/base64"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/sim/core"
)

const (
	defaultDimensions = 64
	maxDimensions     = 4096
)

// pool prefills prompts and generates nothing.
func (c *call) pool(prompts [][]uint32) (*job, error) {
	j, err := c.newJob()
	if err != nil {
		return nil, err
	}
	j.sampling = sampling{n: 1, maxTokens: 1}
	for _, tokens := range prompts {
		if err := c.addPrompt(j, core.Prompt{Tokens: tokens}, true); err != nil {
			return nil, err
		}
	}
	return j, c.run(j)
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

func (c *call) embeddings() error {
	dimensions := defaultDimensions
	if c.fields.read("dimensions", &dimensions) != nil || dimensions < 1 || dimensions > maxDimensions {
		return invalid("dimensions", "dimensions must be from 1 to %d.", maxDimensions)
	}
	prompts, err := c.encodeTexts("input")
	if err != nil {
		return err
	}
	j, err := c.pool(prompts)
	if err != nil {
		return err
	}
	var data []object
	for i, tokens := range prompts {
		var vector any = embed(tokens, dimensions)
		if c.fields.text("encoding_format") == "base64" {
			packed, _ := binary.Append(nil, binary.LittleEndian, vector)
			vector = base64.StdEncoding.EncodeToString(packed)
		}
		data = append(data, object{"object": "embedding", "index": i, "embedding": vector})
	}
	total := c.usage(j).prompt
	return c.reply(object{
		"id": newID("embd-"), "object": "list", "created": time.Now().Unix(), "model": j.model, "data": data,
		"usage": object{"prompt_tokens": total, "total_tokens": total, "completion_tokens": 0, "prompt_tokens_details": nil},
	})
}

type rerankResult struct {
	Index    int     `json:"index"`
	Document object  `json:"document"`
	Score    float32 `json:"relevance_score"`
}

// rerank runs the query followed by each document, as a cross-encoder does.
func (c *call) rerank() error {
	var query string
	var documents []string
	var top int
	if err := c.fields.read("query", &query, "documents", &documents, "top_n", &top); err != nil {
		return err
	}
	if query == "" || len(documents) == 0 || len(documents) > maxChoices || top < 0 {
		return invalid("", "A rerank request needs a query, 1 to %d documents and no negative top_n.", maxChoices)
	}
	var prompts [][]uint32
	var results []rerankResult
	queryVector := embed(c.encodeText(query), maxDimensions)
	for i, document := range documents {
		prompts = append(prompts, c.encodeText(query+document))
		score := (1 + dot(queryVector, embed(c.encodeText(document), maxDimensions))) / 2
		results = append(results, rerankResult{i, object{"text": document}, score})
	}
	j, err := c.pool(prompts)
	if err != nil {
		return err
	}
	slices.SortStableFunc(results, func(a, b rerankResult) int { return cmp.Compare(b.Score, a.Score) })
	total := c.usage(j).prompt
	return c.reply(object{
		"id": newID("rerank-"), "model": j.model, "results": results[:min(cmp.Or(top, len(results)), len(results))],
		"usage": object{"prompt_tokens": total, "total_tokens": total},
	})
}
