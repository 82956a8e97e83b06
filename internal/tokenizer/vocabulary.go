package tokenizer

import (
	"bytes"
	"fmt"
	"hash/maphash"
	"iter"
	"strconv"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// tokenTexts holds a text for each id. Unlike a list of strings, it gives the garbage collector nothing to scan.
type tokenTexts struct {
	joined []byte
	spans  []span // by id
}

type span struct{ start, end uint32 }

// at returns the text of an id, which is empty if there is no such token.
func (t *tokenTexts) at(id uint32) []byte {
	if int64(id) >= int64(len(t.spans)) {
		return nil
	}
	s := t.spans[id]
	return t.joined[s.start:s.end:s.end]
}

func (t *tokenTexts) all() iter.Seq2[uint32, []byte] {
	return func(yield func(uint32, []byte) bool) {
		for id := range uint32(len(t.spans)) {
			if !yield(id, t.at(id)) {
				return
			}
		}
	}
}

func (t *tokenTexts) set(id uint32, text []byte) {
	if missing := int(id) + 1 - len(t.spans); missing > 0 {
		t.spans = append(t.spans, make([]span, missing)...)
	}
	t.spans[id] = span{uint32(len(t.joined)), uint32(len(t.joined) + len(text))}
	t.joined = append(t.joined, text...)
}

// rewriter appends to dst what a token's text becomes.
type rewriter func(dst, text []byte) []byte

// rewritten returns a changed copy of the texts, with the added tokens among them.
func (t *tokenTexts) rewritten(rewrite rewriter, added []addedToken) tokenTexts {
	out := tokenTexts{make([]byte, 0, len(t.joined)), make([]span, 0, len(t.spans)+len(added))}
	var changed []byte
	for id, text := range t.all() {
		if len(text) > 0 {
			changed = rewrite(changed[:0], text)
			out.set(id, changed)
		}
	}
	for _, token := range added {
		out.set(token.id, rewrite(changed[:0], []byte(token.Content)))
	}
	return out
}

// vocabulary is a model's tokens, as its file spells them. A map of them would take several times the memory.
type vocabulary struct {
	tokenTexts
	count  int
	scores []float64 // by id, of a Unigram model
	slots  []uint32  // a hash table of each id plus one, at most two thirds full
}

var vocabularySeed = maphash.MakeSeed()

// slot returns where the id of a token is, or else where it belongs.
func (v *vocabulary) slot(text []byte) *uint32 {
	for i := maphash.Bytes(vocabularySeed, text); ; i++ {
		if slot := &v.slots[i&uint64(len(v.slots)-1)]; *slot == 0 || bytes.Equal(v.at(*slot-1), text) {
			return slot
		}
	}
}

// id returns the id of a token, or noID.
func (v *vocabulary) id(text []byte) uint32 { return *v.slot(text) - 1 }

// add stores a token. Of two with the same text the last is found, and only in a Unigram model does the first keep its id.
func (v *vocabulary) add(id uint32, text []byte) error {
	if id > maxID {
		return fmt.Errorf("the id %d of token %q is above the limit of %d", id, text, maxID)
	}
	slot := v.slot(text)
	if *slot == 0 || v.scores != nil {
		v.count++
	} else {
		v.spans[*slot-1] = span{}
	}
	if len(v.at(id)) > 0 {
		return fmt.Errorf("two tokens have the id %d", id)
	}
	v.set(id, text)
	*slot = id + 1
	return nil
}

// UnmarshalJSONFrom reads an object of ids, or a Unigram model's list of tokens and scores.
func (v *vocabulary) UnmarshalJSONFrom(file *jsontext.Decoder) error {
	value, err := file.ReadValue()
	if err != nil {
		return err
	}
	// Growing these step by step would leave several times their size in garbage.
	most := bytes.Count(value, []byte(",")) + 1
	*v = vocabulary{tokenTexts: tokenTexts{make([]byte, 0, len(value)/2), make([]span, 0, most)}, slots: make([]uint32, tableSize(most*3/2))}
	switch value.Kind() {
	case '{':
		var text []byte
		return eachElement(value, func(d *jsontext.Decoder) error {
			if text, err = appendString(text[:0], d); err != nil {
				return err
			}
			return v.readID(d, text)
		})
	case '[':
		return eachElement(value, v.readScore)
	}
	return fmt.Errorf("%.20s is neither an object nor a list", value)
}

func (v *vocabulary) readID(d *jsontext.Decoder, text []byte) error {
	number, err := d.ReadValue()
	if err != nil {
		return err
	}
	id, err := strconv.ParseUint(string(number), 10, 32)
	if err != nil {
		return fmt.Errorf("%.20s is not an id", number)
	}
	return v.add(uint32(id), text)
}

func (v *vocabulary) readScore(d *jsontext.Decoder) error {
	var token numberedToken
	if err := json.UnmarshalDecode(d, &token); err != nil {
		return err
	}
	v.scores = append(v.scores, token.Number)
	return v.add(uint32(len(v.scores)-1), []byte(token.Text))
}
