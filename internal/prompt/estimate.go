package prompt

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/kvrouter/kvrouter/internal/jinja"
	"github.com/kvrouter/kvrouter/internal/openai"
)

const bytesPerToken = 4

// conversationFields are the members that bear a conversation, in the order of a typical prompt.
var conversationFields = []string{"tools", "documents", "system", "instructions", "messages", "input"}

// Estimate stands in for Encode where that fails or there is no tokenizer. It returns at least one
// prompt. Token ids are used as they are. Text gives one pseudo-token per four bytes, laid out so that
// the next turn of a conversation extends the previous one.
func Estimate(req *openai.Request) []Prompt {
	j := startJob(req)
	defer j.finish()
	if req.Endpoint.TakesPairs() {
		if prompts, err := j.pairs(pseudoTokens); err == nil {
			return prompts
		}
		p, _ := j.estimateFields(req.PairFields())
		return []Prompt{p}
	}
	if holdsChat(req) {
		p, _ := j.estimateFields(conversationFields...)
		p.Detached = req.Endpoint == openai.Responses && jinja.Truth(j.field("previous_response_id"))
		return []Prompt{p}
	}
	inputs, err := j.plainInputs(false)
	if err != nil {
		p, _ := j.estimateFields(plainField(req.Endpoint), "text", "data") // SGLang's /classify, and a plugin's /pooling
		return []Prompt{p}
	}
	prompts := make([]Prompt, len(inputs))
	for i, in := range inputs {
		if in.ids != nil {
			prompts[i] = Prompt{Tokens: in.ids, Length: len(in.ids)}
		} else {
			prompts[i] = Prompt{Tokens: pseudoTokens(in.text), Length: (len(in.text) + bytesPerToken - 1) / bytesPerToken}
		}
	}
	return prompts
}

// opaqueFields are the members in which the engines' other routes take a prompt.
var opaqueFields = slices.Concat(conversationFields, []string{"prompt", "text", "texts", "inputs", "query", "items"})

// fileBytesPerToken suits speech, at some 25 tokens and 16 to 32 KB a second.
const fileBytesPerToken = 1 << 10

// EstimateLength guesses the tokens of a request whose prompt cannot be told. It is at least 1.
func EstimateLength(req *openai.Request) int {
	j := startJob(req)
	defer j.finish()
	p, _ := j.estimateFields(opaqueFields...)
	ids := bytes.Count(req.Field("input_ids"), []byte(",")) + bytes.Count(req.Field("token_ids"), []byte(","))
	return max(p.Length+ids+req.FileBytes()/fileBytesPerToken, 1)
}

// MediaSummary is what can be told of a conversation's images, sounds and videos without a template.
type MediaSummary struct {
	Count   int
	First   uint64 // a hash of the first
	Fetched bool   // an engine that renders the request may fetch a URL
}

// SummarizeMedia looks through a request's conversation.
func SummarizeMedia(req *openai.Request) MediaSummary {
	if !holdsChat(req) {
		return MediaSummary{}
	}
	j := startJob(req)
	defer j.finish()
	_, media := j.estimateFields("messages", "input")
	return media
}

func (j *job) estimateFields(names ...string) (p Prompt, media MediaSummary) {
	s := sketch{text: j.text}
	for _, name := range names {
		j.err = nil
		v := j.field(name)
		switch s.schema = name == "tools"; {
		case j.err != nil:
			s.text = append(s.text, j.req.Field(name)...)
			s.media.Fetched = s.media.Fetched || bytes.Contains(j.req.Field(name), []byte(`url"`))
		case name == "input" && asString(v) != "":
			s.add(object("role", "user", "content", v))
		case name == "system" && asString(v) == "":
			s.add(systemText(v))
		default:
			s.add(v)
		}
		s.align()
	}
	j.text = s.text
	return Prompt{Tokens: pseudoTokens(stringOf(s.text)), Length: s.length()}, s.media
}

// pseudoTokens leaves out a last token that is short, since more text would change it.
func pseudoTokens(text string) []uint32 {
	tokens := make([]uint32, len(text)/bytesPerToken)
	for i := range tokens {
		tokens[i] = binary.LittleEndian.Uint32([]byte(text[i*bytesPerToken:][:bytesPerToken]))
	}
	return tokens
}

// sketch is the text of a request without what does not reach a prompt, or that clients change from
// turn to turn: syntax, escapes, the order of keys, and whether text is a string or a part.
type sketch struct {
	text   []byte
	media  MediaSummary
	schema bool // keys are part of the prompt too
}

// unsketched are the keys of messages and parts whose values are left out.
var unsketched = []string{"type", "role", "id", "status", "signature"}

func (s *sketch) length() int {
	return (len(s.text)+bytesPerToken-1)/bytesPerToken + s.media.Count*TokensPerMediaItem
}

// align pads the text to a whole token.
func (s *sketch) align() {
	for len(s.text)%bytesPerToken != 0 {
		s.text = append(s.text, '\n')
	}
}

func (s *sketch) add(v jinja.Value) {
	switch v := v.(type) {
	case nil:
	case string:
		if strings.HasPrefix(v, billingHeader) {
			_, v, _ = strings.Cut(v, "\n")
		}
		s.text = append(s.text, v...)
		s.align()
	case jinja.List:
		for _, item := range v {
			s.add(item)
		}
	case *jinja.Dict:
		if kind := partType(v); s.schema || modalities[kind] == "" && kind != "image" {
			s.addMembers(v)
			return
		}
		// A medium's bytes say nothing of its tokens, but two different ones must not match.
		start := len(s.text)
		s.addMembers(v)
		hash := xxh3.Hash(s.text[start:])
		s.text = binary.LittleEndian.AppendUint64(s.text[:start], hash)
		if s.media.Count == 0 {
			s.media.First = hash
		}
		s.media.Count++
		s.media.Fetched = s.media.Fetched || hasRemoteURL(v)
	default:
		s.text = fmt.Append(s.text, v)
	}
}

func (s *sketch) addMembers(d *jinja.Dict) {
	s.add(d.At("role"))
	keys := make([]string, 0, 8)
	for key := range d.All() {
		keys = append(keys, key)
	}
	slices.Sort(keys)
	for _, key := range keys {
		switch {
		case key == "cache_control":
		case s.schema:
			s.add(key)
			s.add(d.At(key))
		case !slices.Contains(unsketched, key):
			s.add(d.At(key))
		}
	}
}
