package tokenizer

import (
	"errors"
	"fmt"
	"slices"

	"github.com/go-json-experiment/json"
)

// Parse builds a Tokenizer from the content of a tokenizer.json. Whatever in the file it could not
// follow exactly is an error that names it.
func Parse(tokenizerJSON []byte) (*Tokenizer, error) {
	t, err := parse(tokenizerJSON)
	if err != nil {
		return nil, fmt.Errorf("tokenizer.json: %w", err)
	}
	return t, nil
}

func parse(file []byte) (*Tokenizer, error) {
	var spec fileSpec
	if err := json.Unmarshal(file, &spec, lenientJSON); err != nil {
		return nil, err
	}
	if merges := spec.Model.Merges; merges != nil {
		merges.text = file[merges.start:merges.end]
	}
	if err := spec.Model.check(); err != nil {
		return nil, err
	}
	t := new(Tokenizer)
	pre := preTokenizerBuilder{Tokenizer: t}
	if err := errors.Join(t.addNormalizer(spec.Normalizer), pre.add(spec.PreTokenizer), t.addPostProcessor(spec.PostProcessor)); err != nil {
		return nil, err
	}
	if err := pre.addModel(&spec.Model); err != nil {
		return nil, err
	}
	added := numberAddedTokens(spec.AddedTokens, spec.Model.Vocab)
	t.indexAddedTokens(added)
	var err error
	if t.decoder, err = newDecoder(spec.Decoder, spec.Model.Vocab, added); err != nil {
		return nil, err
	}
	t.finishCutRules()
	return t, nil
}

func (b *preTokenizerBuilder) addModel(spec *modelSpec) (err error) {
	kind := spec.kind()
	if kind == "BPE" {
		var words *wordCache
		b.model, words, err = newModel(spec, b.byteLevel)
		b.words.Store(words)
		return err
	}
	if b.byteLevel {
		return fmt.Errorf("unsupported pre-tokenizer ByteLevel before a %s model", kind)
	}
	b.demoteScanner()
	if kind == "WordPiece" {
		b.wordModel, err = newWordPiece(spec)
	} else {
		b.wordModel, err = newUnigram(spec)
	}
	return err
}

// numberAddedTokens gives out ids as Hugging Face does, which ignores those in the file: a token's
// id in the vocabulary, or else the next free one.
func numberAddedTokens(tokens []addedToken, vocab *vocabulary) []addedToken {
	var added []addedToken
	index := map[string]int{}
	next := uint32(vocab.count)
	for _, token := range tokens {
		if i, repeated := index[token.Content]; repeated {
			token.id = added[i].id
			added[i] = token
		} else if token.Content != "" {
			if token.id = vocab.id([]byte(token.Content)); token.id == noID {
				token.id = next
			}
			next = max(next, token.id+1)
			index[token.Content] = len(added)
			added = append(added, token)
		}
	}
	return added
}

func (t *Tokenizer) indexAddedTokens(added []addedToken) {
	var raw, normalized []addedToken
	for _, token := range added {
		if !token.Normalized {
			raw = append(raw, token)
			continue
		}
		text := padded([]byte(token.Content))
		for _, normalize := range t.normalizers {
			text = normalize(new([]byte), text, textStart)
		}
		token.Content = string(text)
		normalized = append(normalized, token)
	}
	t.rawTokens, t.normalizedTokens = newAddedTokens(raw), newAddedTokens(normalized)
}

func (t *Tokenizer) addPostProcessor(spec *componentSpec) error {
	if spec == nil {
		return nil
	}
	switch spec.Type {
	case "Sequence":
		for _, step := range spec.Processors {
			if err := t.addPostProcessor(step); err != nil {
				return err
			}
		}
	case "ByteLevel": // changes only offsets
	case "RobertaProcessing", "BertProcessing":
		if spec.First == nil || spec.Last == nil {
			return fmt.Errorf("the post-processor %s lacks cls or sep", spec.Type)
		}
		t.before, t.after = slices.Insert(t.before, 0, uint32(spec.First.Number)), append(t.after, uint32(spec.Last.Number))
	case "TemplateProcessing":
		return t.addTemplate(spec)
	default:
		return fmt.Errorf("unsupported post-processor %q", spec.Type)
	}
	return nil
}

func (t *Tokenizer) addTemplate(spec *componentSpec) error {
	if len(t.before)+len(t.after) > 0 {
		return errors.New("unsupported post-processor: a second TemplateProcessing")
	}
	sequences := 0
	for _, part := range spec.Single {
		if part.SpecialToken == nil {
			sequences++
			continue
		}
		token, ok := spec.SpecialTokens[part.SpecialToken.ID]
		switch {
		case !ok:
			return fmt.Errorf("the post-processor uses %q, which is not among its special_tokens", part.SpecialToken.ID)
		case sequences == 0:
			t.before = append(t.before, token.IDs...)
		default:
			t.after = append(t.after, token.IDs...)
		}
	}
	if sequences != 1 {
		return fmt.Errorf("unsupported post-processor: its template has the text %d times", sequences)
	}
	return nil
}
