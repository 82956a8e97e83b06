package tokenizer

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// fileSpec is a tokenizer.json. Its truncation and padding are left out, since engines turn both off.
type fileSpec struct {
	AddedTokens   []addedToken   `json:"added_tokens"`
	Normalizer    *componentSpec `json:"normalizer"`
	PreTokenizer  *componentSpec `json:"pre_tokenizer"`
	PostProcessor *componentSpec `json:"post_processor"`
	Decoder       *componentSpec `json:"decoder"`
	Model         modelSpec      `json:"model"`
}

// componentSpec has the fields of every kind of normalizer, pre-tokenizer, post-processor and decoder.
type componentSpec struct {
	Type          string           `json:"type"`
	Normalizers   []*componentSpec `json:"normalizers"`
	PreTokenizers []*componentSpec `json:"pretokenizers"`
	Processors    []*componentSpec `json:"processors"`
	Decoders      []*componentSpec `json:"decoders"`

	Pattern          struct{ String, Regex string } `json:"pattern"`
	Content          string                         `json:"content"`
	Prepend          string                         `json:"prepend"`
	StripLeft        bool                           `json:"strip_left"`
	StripRight       bool                           `json:"strip_right"`
	Behavior         string                         `json:"behavior"`
	Invert           bool                           `json:"invert"`
	AddPrefixSpace   *bool                          `json:"add_prefix_space"`
	UseRegex         *bool                          `json:"use_regex"`
	IndividualDigits bool                           `json:"individual_digits"`
	Replacement      string                         `json:"replacement"`
	PrependScheme    string                         `json:"prepend_scheme"`
	Split            *bool                          `json:"split"`
	Start            int                            `json:"start"`
	Stop             int                            `json:"stop"`

	Single        []struct{ SpecialToken *templatePart } `json:"single"`
	SpecialTokens map[string]struct {
		IDs []uint32 `json:"ids"`
	} `json:"special_tokens"`
}

type templatePart struct {
	ID string `json:"id"`
}

func (c *componentSpec) prependScheme() string {
	if c.AddPrefixSpace != nil && !*c.AddPrefixSpace {
		return "never"
	}
	return cmp.Or(c.PrependScheme, "always")
}

type modelSpec struct {
	Type          string      `json:"type"`
	Vocab         vocabulary  `json:"vocab"`
	Merges        []mergePair `json:"merges"`
	UnknownToken  *string     `json:"unk_token"`
	FuseUnknown   bool        `json:"fuse_unk"`
	ByteFallback  bool        `json:"byte_fallback"`
	IgnoreMerges  bool        `json:"ignore_merges"`
	Dropout       float64     `json:"dropout"`
	SubwordPrefix string      `json:"continuing_subword_prefix"`
	WordSuffix    string      `json:"end_of_word_suffix"`
}

func (m *modelSpec) check() error {
	switch {
	case m.Type != "BPE" && m.Type != "":
		return fmt.Errorf("unsupported model %q: only BPE is", m.Type)
	case len(m.Vocab) == 0 || m.Merges == nil:
		return errors.New("no BPE model: model.vocab or model.merges is missing")
	case m.Dropout != 0:
		return errors.New("unsupported BPE option dropout")
	case m.SubwordPrefix != "":
		return errors.New("unsupported BPE option continuing_subword_prefix")
	case m.WordSuffix != "":
		return errors.New("unsupported BPE option end_of_word_suffix")
	case len(m.Merges) >= noRank:
		return fmt.Errorf("%d merges are more than the limit of %d", len(m.Merges), noRank-1)
	}
	taken := newBitset(1 << idBits)
	for token, id := range m.Vocab {
		if id >= 1<<idBits-1 {
			return fmt.Errorf("the id %d of token %q is above the limit of %d", id, token, 1<<idBits-2)
		}
		if taken.has(id) {
			return fmt.Errorf("two tokens have the id %d", id)
		}
		taken.add(id)
	}
	return nil
}

type vocabulary map[string]uint32

// UnmarshalJSONFrom skips the list that a Unigram model has here, so that check can name the model.
func (v *vocabulary) UnmarshalJSONFrom(d *jsontext.Decoder) error {
	if d.PeekKind() == '[' {
		return d.SkipValue()
	}
	return json.UnmarshalDecode(d, (*map[string]uint32)(v))
}

type mergePair [2]string

// UnmarshalJSONFrom reads both spellings of a merge: "a b" and ["a", "b"].
func (p *mergePair) UnmarshalJSONFrom(d *jsontext.Decoder) error {
	if d.PeekKind() == '[' {
		return json.UnmarshalDecode(d, (*[2]string)(p))
	}
	token, err := d.ReadToken()
	if err != nil {
		return err
	}
	var ok bool
	if p[0], p[1], ok = strings.Cut(token.String(), " "); !ok {
		return fmt.Errorf("the merge %q is not two tokens", p[0])
	}
	return nil
}
