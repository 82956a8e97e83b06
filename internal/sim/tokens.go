package sim

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/prompt"
	"github.com/kvrouter/kvrouter/internal/sim/core"
)

// promptEncoder turns the prompts of requests into tokens, as one engine would.
type promptEncoder struct {
	encoder    *prompt.Encoder
	engine     string
	faults     func() Faults
	extraToken uint32 // for Faults.ExtraToken
}

func loadEncoder(config *Config) (*prompt.Encoder, error) {
	if config.Encoder != nil {
		return config.Encoder, nil
	}
	return prompt.Load(context.Background(), prompt.Source{Tokenizer: config.modelRoot(), Engine: config.Engine})
}

// modelRoot tells a router where to find the same tokenizer.
func (c *Config) modelRoot() string { return cmp.Or(c.Tokenizer, prompt.BuiltinName) }

// routerFields mean something to the router's parser, but nothing to a prompt.
var routerFields = []string{
	"model", "cache_salt", "nvext", "lora_path", "lora_request", "extra_key", "vllm_xargs", "kv_cache_report_mode", "kv_transfer_params",
}

// view presents a body to the tokenizer.
func view(endpoint openai.Endpoint, body fields) (*openai.Request, error) {
	text := []byte{'{'}
	for name, value := range body {
		if slices.Contains(routerFields, name) {
			continue
		}
		if len(text) > 1 {
			text = append(text, ',')
		}
		text = append(append(append(text, marshal(name)...), ':'), value...)
	}
	return openai.Parse(endpoint, append(text, '}'))
}

func (e *promptEncoder) encode(endpoint openai.Endpoint, body fields) ([]prompt.Prompt, error) {
	request, err := view(endpoint, body)
	if err != nil {
		return nil, invalid("", "%v", err)
	}
	// The scope only keeps the encoder's cache of text apart.
	prompts, err := e.encoder.Encode(request, block.Scope{})
	if err != nil {
		return nil, invalid("", "%v", err)
	}
	return prompts, nil
}

func (e *promptEncoder) encodeText(text string) []uint32 {
	return e.skew(e.encoder.Tokenizer().Encode(nil, text, true))
}

// skew applies the fault of a tokenizer that differs from the router's.
func (e *promptEncoder) skew(tokens []uint32) []uint32 {
	if !e.faults().ExtraToken || len(tokens) == 0 {
		return tokens
	}
	return slices.Concat([]uint32{e.extraToken}, tokens)
}

// encodeTexts reads a member that is a string, token ids, or a list of either.
// Ids are not checked against the vocabulary, so that traces can use any.
func (e *promptEncoder) encodeTexts(from fields, name string) ([][]uint32, error) {
	if !from.has(name) {
		return nil, invalid(name, "Field required: %s", name)
	}
	body := from.only("add_special_tokens", "truncate_prompt_tokens", "truncation_side", "max_tokens")
	body["prompt"] = from[name]
	prompts, err := e.encode(openai.Completions, body)
	if err != nil {
		return nil, err
	}
	if len(prompts) == 0 {
		return nil, invalid(name, "Please provide at least one prompt.")
	}
	all := make([][]uint32, len(prompts))
	for i, each := range prompts {
		if all[i] = each.Tokens; slices.Contains(body["prompt"], '"') {
			all[i] = e.skew(each.Tokens)
		}
	}
	return all, nil
}

func (e *promptEncoder) encodeChat(endpoint openai.Endpoint, chat fields) (encoded core.Prompt, err error) {
	if e.engine == TRTLLM && chat.has("prompt_token_ids") {
		err = chat.read("prompt_token_ids", &encoded.Tokens)
		return encoded, err
	}
	var transfer fields
	if e.engine == VLLM && chat.read("kv_transfer_params", &transfer) == nil && transfer.has("prompt_token_ids") {
		err = transfer.read("prompt_token_ids", &encoded.Tokens)
		return encoded, err
	}
	turns := "messages"
	if endpoint == openai.Responses {
		turns = "input"
	}
	if chat[turns].Kind() != '[' {
		return encoded, invalid(turns, "Field required: %s", turns)
	}
	prompts, err := e.encode(endpoint, chat)
	if err != nil {
		return encoded, err
	}
	if !prompts[0].Exact {
		if marked, media := markMedia(chat, turns); len(media) > 0 {
			return e.encodeAroundMedia(endpoint, marked, media)
		}
	}
	return core.Prompt{Tokens: e.skew(prompts[0].Tokens)}, nil
}

const (
	// mediaMark stands for an item in the rendered text. It is a noncharacter.
	mediaMark   = "\uFDD0"
	mediaTokens = 64
)

var mediaTypes = []string{"image", "image_url", "input_image", "audio_url", "input_audio", "video_url"}

// markMedia replaces each media part with a mark, and returns their digests.
func markMedia(chat fields, turns string) (marked fields, media [][sha256.Size]byte) {
	var messages []fields
	_ = chat.read(turns, &messages)
	for _, message := range messages {
		var parts []fields
		if message.read("content", &parts) != nil || len(parts) == 0 {
			continue
		}
		for i, part := range parts {
			if slices.Contains(mediaTypes, part.text("type")) {
				media = append(media, sha256.Sum256(marshal(part)))
				parts[i] = fields{"type": marshal("text"), "text": marshal(mediaMark)}
			}
		}
		message["content"] = marshal(parts)
	}
	marked = maps.Clone(chat)
	marked[turns] = marshal(messages)
	return marked, media
}

// encodeAroundMedia gives each item a run of placeholder tokens. They are the
// same for every item, except in SGLang, where they come from its digest.
func (e *promptEncoder) encodeAroundMedia(endpoint openai.Endpoint, marked fields, media [][sha256.Size]byte) (encoded core.Prompt, err error) {
	request, err := view(endpoint, marked)
	if err != nil {
		return encoded, invalid("", "%v", err)
	}
	text, err := e.encoder.Render(request)
	if err != nil {
		return encoded, invalid("", "%v", err)
	}
	tokenizer := e.encoder.Tokenizer()
	for i, segment := range strings.SplitN(text, mediaMark, len(media)+1) {
		if i > 0 {
			placeholder := uint32(tokenizer.VocabSize())
			if e.engine == SGLang {
				placeholder = 1_000_000 + binary.BigEndian.Uint32(media[i-1][:])%(1<<30)
			}
			encoded.Media = append(encoded.Media, core.Media{ID: fmt.Sprintf("%x", media[i-1]), Start: len(encoded.Tokens), Length: mediaTokens})
			encoded.Tokens = append(encoded.Tokens, slices.Repeat([]uint32{placeholder}, mediaTokens)...)
		}
		if encoded.Tokens = tokenizer.Encode(encoded.Tokens, segment, false); i == 0 {
			encoded.Tokens = e.skew(encoded.Tokens)
		}
	}
	return encoded, nil
}
