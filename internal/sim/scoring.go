package sim

import (
	"math"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
)

// detokenize answers with vLLM's prompt, or with SGLang's text.
func detokenize(c *call) error {
	if _, err := c.target(); err != nil {
		return err
	}
	var tokens []uint32
	if !c.fields.has("tokens") || c.fields.read("tokens", &tokens) != nil {
		return invalid("tokens", "Field required: tokens, as a list of token ids")
	}
	name := "prompt"
	if c.config.Engine == SGLang {
		name = "text"
	}
	return c.reply(object{name: c.encoder.Tokenizer().Decode(tokens)})
}

// texts reads a member that is a string or a list of them.
func (f fields) texts(name string) (list []string) {
	if text := f.text(name); text != "" {
		return []string{text}
	}
	_ = f.read(name, &list)
	return list
}

// runPairs runs each document after its query, or after the only one, and returns how alike each pair is.
func runPairs(c *call, queries, documents []string) (j *job, scores []float32, err error) {
	if len(documents) == 0 || (len(queries) != 1 && len(queries) != len(documents)) {
		return nil, nil, invalid("", "Input lengths must be either 1:1, 1:N or N:N")
	}
	var prompts [][]uint32
	for i, document := range documents {
		query := queries[i%len(queries)]
		prompts = append(prompts, c.encodeText(query+document))
		scores = append(scores, (1+dot(embed(c.encodeText(query), maxDimensions), embed(c.encodeText(document), maxDimensions)))/2)
	}
	j, err = c.pool(prompts)
	return j, scores, err
}

func vllmScore(c *call) error {
	var queries, documents []string
	for _, names := range [][2]string{{"queries", "documents"}, {"queries", "items"}, {"data_1", "data_2"}, {"text_1", "text_2"}} {
		if queries == nil && c.fields.has(names[0]) && c.fields.has(names[1]) {
			queries, documents = c.fields.texts(names[0]), c.fields.texts(names[1])
		}
	}
	j, scores, err := runPairs(c, queries, documents)
	if err != nil {
		return err
	}
	return replyList(c, j, "score-", func(i int) object { return object{"object": "score", "score": scores[i]} })
}

func sglangScore(c *call) error {
	delete(c.fields, "cache_salt") // the route has no such field
	j, scores, err := runPairs(c, c.fields.texts("query"), c.fields.texts("items"))
	if err != nil {
		return err
	}
	var rows [][]float32
	for _, score := range scores {
		rows = append(rows, []float32{score, 1 - score})
	}
	return c.reply(object{"object": "scoring", "model": j.model, "scores": rows, "usage": pooledUsage(c, j)})
}

func pooledUsage(c *call, j *job) object {
	total := c.usage(j).prompt
	return object{"prompt_tokens": total, "total_tokens": total, "completion_tokens": 0, "prompt_tokens_details": nil}
}

// replyList answers with an item for each of a job's prompts.
func replyList(c *call, j *job, idPrefix string, item func(index int) object) error {
	data := make([]object, len(j.choices))
	for i := range data {
		data[i] = item(i)
		data[i]["index"] = i
	}
	return c.reply(object{
		"id": newID(idPrefix), "object": "list", "created": time.Now().Unix(), "model": j.model, "data": data, "usage": pooledUsage(c, j),
	})
}

// poolInput runs a request's input, or its messages.
func poolInput(c *call, endpoint openai.Endpoint) (*job, error) {
	if c.fields.has("messages") && c.config.Engine != SGLang {
		chat, err := c.encodeChat(endpoint, c.fields)
		if err != nil {
			return nil, err
		}
		return c.pool([][]uint32{chat.Tokens})
	}
	prompts, err := c.encodeTexts("input")
	if err != nil {
		return nil, err
	}
	return c.pool(prompts)
}

func pooling(c *call) error {
	j, err := poolInput(c, openai.Pooling)
	if err != nil {
		return err
	}
	return replyList(c, j, "pool-", func(i int) object {
		return object{"object": "pooling", "data": embed(j.choices[i].promptTokens(), defaultDimensions)}
	})
}

func classify(c *call) error {
	ignoreSGLangScope(c)
	j, err := poolInput(c, openai.Classify)
	if err != nil {
		return err
	}
	return replyList(c, j, "classify-", func(i int) object {
		first, label := math.Abs(float64(embed(j.choices[i].promptTokens(), 2)[0])), "LABEL_0"
		if first < 0.5 {
			label = "LABEL_1"
		}
		return object{"label": label, "probs": []float64{first, 1 - first}, "num_classes": 2}
	})
}

// sglangReward is SGLang's own /classify, which takes text and is not the API of /v1/classify.
func sglangReward(c *call) error {
	ignoreSGLangScope(c)
	text := c.fields.text("text")
	if text == "" {
		return invalid("", "Either text, input_ids, or image should be provided")
	}
	tokens := c.encodeText(text)
	if _, err := c.pool([][]uint32{tokens}); err != nil {
		return err
	}
	return c.reply(object{"embedding": embed(tokens, 2), "meta_info": object{"id": newID(""), "prompt_tokens": len(tokens)}})
}

// ignoreSGLangScope is for the routes on which SGLang takes neither an adapter nor a salt, and says nothing of it.
func ignoreSGLangScope(c *call) {
	if c.config.Engine == SGLang {
		delete(c.fields, "cache_salt")
		c.fields["model"] = marshal(c.config.Model)
	}
}
