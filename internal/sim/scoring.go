package sim

import (
	"cmp"
	"slices"
)

// runPairs runs each document after its query, or after the only one, and returns how alike each pair is.
func runPairs(p *process, w *reply, r *request, queries, documents []string) (j *job, scores []float32, err error) {
	if len(documents) == 0 || (len(queries) != 1 && len(queries) != len(documents)) {
		return nil, nil, invalid("", "Input lengths must be either 1:1, 1:N or N:N")
	}
	var prompts [][]uint32
	for i, document := range documents {
		query := queries[i%len(queries)]
		prompts = append(prompts, p.prompts.encodeText(query+document))
		scores = append(scores, (1+dot(embed(p.prompts.encodeText(query), maxDimensions), embed(p.prompts.encodeText(document), maxDimensions)))/2)
	}
	j, err = pool(p, w, r, prompts)
	return j, scores, err
}

func vllmScore(p *process, w *reply, r *request) error {
	var queries, documents []string
	for _, names := range [][2]string{{"queries", "documents"}, {"queries", "items"}, {"data_1", "data_2"}, {"text_1", "text_2"}} {
		if queries == nil && r.fields.has(names[0]) && r.fields.has(names[1]) {
			queries, documents = r.fields.texts(names[0]), r.fields.texts(names[1])
		}
	}
	j, scores, err := runPairs(p, w, r, queries, documents)
	if err != nil {
		return err
	}
	return replyList(w, j, "score-", func(i int) object { return object{"object": "score", "score": scores[i]} })
}

func sglangScore(p *process, w *reply, r *request) error {
	delete(r.fields, "cache_salt") // the route has no such field
	j, scores, err := runPairs(p, w, r, r.fields.texts("query"), r.fields.texts("items"))
	if err != nil {
		return err
	}
	var rows [][]float32
	for _, score := range scores {
		rows = append(rows, []float32{score, 1 - score})
	}
	return w.json(object{"object": "scoring", "model": j.model, "scores": rows, "usage": pooledUsage(j)})
}

type rerankResult struct {
	Index    int     `json:"index"`
	Document object  `json:"document"`
	Score    float32 `json:"relevance_score"`
}

// rerank runs the query followed by each document, as a cross-encoder does.
func rerank(p *process, w *reply, r *request) error {
	var query string
	var documents []string
	var top int
	if err := r.fields.read("query", &query, "documents", &documents, "top_n", &top); err != nil {
		return err
	}
	if query == "" || len(documents) == 0 || len(documents) > maxChoices || top < 0 {
		return invalid("", "A rerank request needs a query, 1 to %d documents and no negative top_n.", maxChoices)
	}
	j, scores, err := runPairs(p, w, r, []string{query}, documents)
	if err != nil {
		return err
	}
	results := make([]rerankResult, len(documents))
	for i, document := range documents {
		results[i] = rerankResult{i, object{"text": document}, scores[i]}
	}
	slices.SortStableFunc(results, func(a, b rerankResult) int { return cmp.Compare(b.Score, a.Score) })
	total := j.usage().prompt
	return w.json(object{
		"id": newID("rerank-"), "model": j.model, "results": results[:min(cmp.Or(top, len(results)), len(results))],
		"usage": object{"prompt_tokens": total, "total_tokens": total},
	})
}
