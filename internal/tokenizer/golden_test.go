package tokenizer

import (
	"encoding/json"
	"maps"
	"os"
	"slices"
	"sync"
	"testing"
)

type object = map[string]any

// goldenFile is written by "make tokenizer-data". Its ids are Hugging Face's.
type goldenFile struct {
	Texts     []string
	Bases     map[string]object
	Pipelines []*pipeline
}

type pipeline struct {
	Name, Base string
	Overrides  object
	IDs        [][]uint32
	tokenizer  *Tokenizer
}

var golden = sync.OnceValue(func() *goldenFile {
	content, err := os.ReadFile("testdata/golden.json")
	file := new(goldenFile)
	if err == nil {
		err = json.Unmarshal(content, file)
	}
	if err != nil {
		panic(err)
	}
	for _, p := range file.Pipelines {
		if p.tokenizer, err = Parse(restyle(file.Bases[p.Base], p.Overrides)); err != nil {
			panic(p.Name + ": " + err.Error())
		}
	}
	return file
})

// restyle replaces parts of a tokenizer.json. Options of the model are merged, and tokens appended.
func restyle(base, overrides object) []byte {
	spec := maps.Clone(base)
	for part, value := range overrides {
		switch part {
		case "model":
			model := maps.Clone(base[part].(object))
			maps.Copy(model, value.(object))
			value = model
		case "added_tokens":
			value = slices.Concat(base[part].([]any), value.([]any))
		}
		spec[part] = value
	}
	content, err := json.Marshal(spec)
	if err != nil {
		panic(err)
	}
	return content
}

func family(name string) *Tokenizer {
	i := slices.IndexFunc(golden().Pipelines, func(p *pipeline) bool { return p.Name == name })
	return golden().Pipelines[i].tokenizer
}

func TestEveryPipelineGivesHuggingFacesIDs(t *testing.T) {
	for _, p := range golden().Pipelines {
		for i, text := range golden().Texts {
			for _, cache := range []string{"cold", "warm"} {
				if got := p.tokenizer.Encode(nil, text, true); !slices.Equal(got, p.IDs[i]) {
					t.Errorf("%s, %s: %q\n got %v\nwant %v", p.Name, cache, text, got, p.IDs[i])
				}
			}
			if got, want := p.tokenizer.Encode(nil, text, false), p.IDs[i][1:len(p.IDs[i])-1]; !slices.Equal(got, want) {
				t.Errorf("%s without special tokens: %q\n got %v\nwant %v", p.Name, text, got, want)
			}
		}
	}
}
