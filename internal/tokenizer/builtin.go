package tokenizer

import (
	_ "embed"
	"slices"
	"strings"
	"sync"

	"github.com/go-json-experiment/json"
)

// builtinWords lists word parts, with _ for a space and / for a newline, and then, after an empty
// line, common English words.
//
//go:embed builtin_words.txt
var builtinWords string

// Builtin returns a small byte-level BPE for English that needs no download, with the special tokens
// <|endoftext|>, <|im_start|> and <|im_end|>. It belongs to no real model.
func Builtin() *Tokenizer { return builtin() }

// BuiltinJSON returns the tokenizer.json of Builtin.
func BuiltinJSON() []byte { return slices.Clone(builtinJSON()) }

var builtin = sync.OnceValue(func() *Tokenizer {
	t, err := Parse(builtinJSON())
	if err != nil {
		panic(err)
	}
	return t
})

var builtinJSON = sync.OnceValue(func() []byte {
	type object = map[string]any
	v := builtinVocabulary()
	var added []object
	for i, content := range []string{"<|endoftext|>", "<|im_start|>", "<|im_end|>"} {
		added = append(added, object{
			"id": len(v.ids) + i, "content": content, "special": true,
			"single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
		})
	}
	byteLevel := object{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false}
	split := object{"type": "Split", "pattern": object{"Regex": llama3Pattern}, "behavior": "Isolated", "invert": false}
	file, err := json.Marshal(object{
		"version":       "1.0",
		"added_tokens":  added,
		"pre_tokenizer": object{"type": "Sequence", "pretokenizers": []object{split, byteLevel}},
		"decoder":       byteLevel,
		"model":         object{"type": "BPE", "vocab": v.ids, "merges": v.merges},
	}, json.Deterministic(true))
	if err != nil {
		panic(err)
	}
	return file
})

func builtinVocabulary() *growingVocabulary {
	v := &growingVocabulary{ids: map[string]int{}, ranks: map[[2]string]int{}}
	for b, r := range byteAlphabet {
		v.ids[string(r)] = b
	}
	const blank = "Ġ"
	spell := strings.NewReplacer("_", blank, "/", "Ċ")
	parts, words, _ := strings.Cut(builtinWords, "\n\n")
	for part := range strings.FieldsSeq(parts) {
		v.learn(spell.Replace(part))
	}
	for i, word := range strings.Fields(words) {
		v.learn(blank + word)
		if i < 200 { // the commonest also start sentences
			v.learn(blank + strings.ToUpper(word[:1]) + word[1:])
		}
	}
	return v
}

// growingVocabulary builds merges from a list of words.
type growingVocabulary struct {
	ids    map[string]int
	ranks  map[[2]string]int
	merges [][2]string
}

// learn adds the merges that word lacks to become one token. They rank last, so earlier words stay whole.
func (v *growingVocabulary) learn(word string) {
	for symbols := strings.Split(word, ""); len(symbols) > 1; {
		best, bestRank := 0, len(v.merges)
		for i := range len(symbols) - 1 {
			if rank, ok := v.ranks[[2]string(symbols[i:])]; ok && rank < bestRank {
				best, bestRank = i, rank
			}
		}
		pair := [2]string(symbols[best:])
		if bestRank == len(v.merges) {
			v.ranks[pair], v.merges = bestRank, append(v.merges, pair)
		}
		if _, ok := v.ids[pair[0]+pair[1]]; !ok {
			v.ids[pair[0]+pair[1]] = len(v.ids)
		}
		symbols = slices.Replace(symbols, best, best+2, pair[0]+pair[1])
	}
}
