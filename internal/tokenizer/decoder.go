package tokenizer

import (
	"bytes"
	"fmt"
	"strconv"
	"strings"
)

// decoder holds the text of every id.
type decoder struct {
	texts        tokenTexts
	leadingSpace string // dropped once from the start of a text, where encoding put it
}

func (d *decoder) decode(ids []uint32) string {
	var text strings.Builder
	for _, id := range ids {
		text.Write(d.texts.at(id))
	}
	return strings.TrimPrefix(text.String(), d.leadingSpace)
}

func newDecoder(spec *componentSpec, vocab *vocabulary, added []addedToken) (*decoder, error) {
	var b decoderBuilder
	if err := b.add(spec); err != nil {
		return nil, err
	}
	buffers := make([][]byte, len(b.steps))
	texts := vocab.rewritten(func(dst, text []byte) []byte {
		for i, step := range b.steps {
			buffers[i] = step(buffers[i][:0], text)
			text = buffers[i]
		}
		return append(dst, text...)
	}, added)
	return &decoder{texts, b.leadingSpace}, nil
}

// decoderBuilder turns the file's decoder into the steps from a token's spelling to its text.
type decoderBuilder struct {
	steps        []rewriter
	leadingSpace string
}

func (b *decoderBuilder) add(spec *componentSpec) error {
	if spec == nil {
		return nil
	}
	switch {
	case spec.Type == "Sequence":
		for _, step := range spec.Decoders {
			if err := b.add(step); err != nil {
				return err
			}
		}
	case spec.Type == "ByteLevel":
		b.steps = append(b.steps, func(dst, token []byte) []byte {
			if text, ok := appendFromByteAlphabet(dst, token); ok {
				return text
			}
			return append(dst, token...)
		})
	case spec.Type == "ByteFallback":
		b.steps = append(b.steps, appendFromFallbackToken)
	case spec.Type == "Replace" && spec.Pattern.String != "":
		b.addReplace(spec.Pattern.String, spec.Content)
	case spec.Type == "Metaspace" && spec.Replacement != "":
		b.addReplace(spec.Replacement, " ")
		if spec.prependScheme() != "never" {
			b.leadingSpace = " "
		}
	case spec.Type == "Strip" && spec.Start == 1 && spec.Stop == 0:
		b.leadingSpace = spec.Content
	case spec.Type == "WordPiece": // without its tidying of the spaces around punctuation
		b.leadingSpace = " "
		b.steps = append(b.steps, func(dst, token []byte) []byte {
			rest, continues := bytes.CutPrefix(token, []byte(spec.Prefix))
			if !continues {
				dst = append(dst, ' ')
			}
			return append(dst, rest...)
		})
	case spec.Type == "Fuse":
	default:
		return fmt.Errorf("unsupported decoder %q", spec.Type)
	}
	return nil
}

func (b *decoderBuilder) addReplace(pattern, replacement string) {
	old := []byte(pattern)
	b.steps = append(b.steps, func(dst, token []byte) []byte { return appendReplaced(dst, token, old, replacement) })
}

// appendFromFallbackToken turns a token such as <0x0A> into its byte.
func appendFromFallbackToken(dst, token []byte) []byte {
	if len(token) == len("<0x00>") && string(token[:3]) == "<0x" && token[5] == '>' {
		if b, err := strconv.ParseUint(string(token[3:5]), 16, 8); err == nil {
			return append(dst, byte(b))
		}
	}
	return append(dst, token...)
}
