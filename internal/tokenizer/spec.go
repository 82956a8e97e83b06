package tokenizer

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"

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

	CleanText     bool   `json:"clean_text"`
	HandleChinese bool   `json:"handle_chinese_chars"`
	StripAccents  *bool  `json:"strip_accents"`
	Lowercase     bool   `json:"lowercase"`
	CharacterMap  []byte `json:"precompiled_charsmap"`
	Prefix        string `json:"prefix"`

	First         *numberedToken                         `json:"cls"`
	Last          *numberedToken                         `json:"sep"`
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
	Vocab         *vocabulary `json:"vocab"`
	Merges        *mergeList  `json:"merges"`
	UnknownToken  *string     `json:"unk_token"`
	FuseUnknown   bool        `json:"fuse_unk"`
	ByteFallback  bool        `json:"byte_fallback"`
	IgnoreMerges  bool        `json:"ignore_merges"`
	Dropout       float64     `json:"dropout"`
	SubwordPrefix string      `json:"continuing_subword_prefix"`
	WordSuffix    string      `json:"end_of_word_suffix"`

	MaxWordCharacters int     `json:"max_input_chars_per_word"`
	UnknownID         *uint32 `json:"unk_id"`
}

// kind returns the model's type, which older files leave to be seen from its fields.
func (m *modelSpec) kind() string {
	switch {
	case m.Type != "":
		return m.Type
	case m.Vocab != nil && m.Vocab.scores != nil:
		return "Unigram"
	case m.Merges == nil && m.MaxWordCharacters > 0:
		return "WordPiece"
	case m.Merges == nil && m.UnknownToken != nil:
		return "WordLevel"
	}
	return "BPE"
}

func (m *modelSpec) check() error {
	switch kind := m.kind(); {
	case m.Vocab == nil || m.Vocab.count == 0:
		return errors.New("model.vocab is missing or empty")
	case kind == "WordPiece" || kind == "Unigram":
	case kind != "BPE":
		return fmt.Errorf("unsupported model %q: only BPE, WordPiece and Unigram are", kind)
	case m.Merges == nil:
		return errors.New("no BPE model: model.merges is missing")
	case m.Dropout != 0:
		return errors.New("unsupported BPE option dropout")
	case m.SubwordPrefix != "":
		return errors.New("unsupported BPE option continuing_subword_prefix")
	case m.WordSuffix != "":
		return errors.New("unsupported BPE option end_of_word_suffix")
	}
	return nil
}

// numberedToken is a token with its id or its score.
type numberedToken struct {
	Text   string
	Number float64
}

// UnmarshalJSONFrom reads a list of the two.
func (t *numberedToken) UnmarshalJSONFrom(d *jsontext.Decoder) error {
	var pair [2]jsontext.Value
	if err := json.UnmarshalDecode(d, &pair); err != nil {
		return err
	}
	return errors.Join(json.Unmarshal(pair[0], &t.Text), json.Unmarshal(pair[1], &t.Number))
}

// mergeList is the place of model.merges in the file. It is read later, straight into ids.
type mergeList struct {
	start, end int64
	text       []byte // filled in from those
}

// UnmarshalJSONFrom passes over the list.
func (l *mergeList) UnmarshalJSONFrom(d *jsontext.Decoder) error {
	value, err := d.ReadValue()
	if err == nil && value.Kind() != '[' {
		return fmt.Errorf("%.20s is not a list", value)
	}
	l.start, l.end = d.InputOffset()-int64(len(value)), d.InputOffset()
	return err
}

// each calls found with the joined text of each merge, and the length of its first token. It reads
// both spellings of a merge: "a b" and ["a", "b"].
func (l *mergeList) each(found func(both []byte, cut int) error) error {
	var both []byte
	return eachElement(l.text, func(d *jsontext.Decoder) (err error) {
		if d.PeekKind() != '[' {
			if both, err = appendString(both[:0], d); err != nil {
				return err
			}
			cut := bytes.IndexByte(both, ' ')
			if cut < 0 {
				return fmt.Errorf("the merge %q is not two tokens", both)
			}
			return found(append(both[:cut], both[cut+1:]...), cut)
		}
		_, openErr := d.ReadToken()
		first, firstErr := appendString(both[:0], d)
		both, err = appendString(first, d)
		if end, _ := d.ReadToken(); cmp.Or(openErr, firstErr, err) != nil || end.Kind() != ']' {
			return fmt.Errorf("the merge that starts with %q is not two tokens", first)
		}
		return found(both, len(first))
	})
}

var lenientJSON = jsontext.AllowDuplicateNames(true)

// eachElement has read take the elements of a JSON list, or the members of an object, one by one.
func eachElement(value []byte, read func(*jsontext.Decoder) error) error {
	d := jsontext.NewDecoder(bytes.NewBuffer(value), lenientJSON) // it reads a Buffer in place
	_, err := d.ReadToken()
	for err == nil && d.PeekKind() != ']' && d.PeekKind() != '}' {
		err = read(d)
	}
	return err
}

// appendString appends the next value, which must be a string.
func appendString(dst []byte, d *jsontext.Decoder) ([]byte, error) {
	quoted, err := d.ReadValue()
	if err != nil {
		return nil, err
	}
	if quoted.Kind() != '"' {
		return nil, fmt.Errorf("%.20s is not a token", quoted)
	}
	return jsontext.AppendUnquote(dst, quoted)
}
