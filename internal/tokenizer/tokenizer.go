// Package tokenizer turns text into the token ids that Hugging Face's tokenizers library gives for
// the same tokenizer.json, for BPE models over bytes or characters, WordPiece and Unigram.
//
// Text passes through four steps: added tokens are matched, the rest is normalized, then split into
// words, and each word is merged into tokens or found in a cache of words.
//
// The package does no I/O. A Tokenizer and a PrefixCache are safe for concurrent use.
package tokenizer

import (
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

// Tokenizer encodes and decodes text for one model.
type Tokenizer struct {
	rawTokens        *addedTokens // matched in the text as given
	normalizedTokens *addedTokens // matched after normalization
	normalizers      []normalizer
	stages           []stage   // the pre-tokenizer, apart from a final scanner
	scanner          *scanner  // nil if the last stage yields whole words
	model            *model    // BPE
	wordModel        wordModel // instead of model
	before, after    []uint32  // what the post-processor puts around a text
	decoder          *decoder
	cuts             cutRules

	words    atomic.Pointer[wordCache]
	encoders sync.Pool
}

// Encode appends the ids of text to dst. With addSpecial it also adds what the post-processor puts
// around a text, such as a BOS token. It never truncates or pads. A very long text is shared with
// idle cores. Bytes that are not valid UTF-8 are encoded as the bytes that they are.
func (t *Tokenizer) Encode(dst []uint32, text string, addSpecial bool) []uint32 {
	if len(text) < minSharedBytes || spareCores() <= 0 {
		before, after := t.specialTokens(addSpecial)
		return append(t.encodeChunk(append(dst, before...), text, true), after...)
	}
	chunks := t.cutIntoChunks(nil, text, sharedChunkBytes)
	t.encodeMissing(chunks, cloneIDs)
	return t.joinChunks(dst, chunks, addSpecial)
}

func (t *Tokenizer) specialTokens(wanted bool) (before, after []uint32) {
	if !wanted {
		return nil, nil
	}
	return t.before, t.after
}

// Decode returns the text of ids, special tokens included. It skips unknown ids, and replaces each
// run of bytes that is not valid UTF-8 with U+FFFD.
func (t *Tokenizer) Decode(ids []uint32) string {
	return strings.ToValidUTF8(t.decoder.decode(ids), "\uFFFD")
}

// Piece returns one token's bytes, which need not be whole characters. An unknown id has none.
func (t *Tokenizer) Piece(id uint32) string { return string(t.decoder.texts.at(id)) }

// VocabSize returns one more than the highest id, added tokens included.
func (t *Tokenizer) VocabSize() int { return len(t.decoder.texts.spans) }

// padding is the spare capacity that every byte slice in the pipeline has behind its end, so that
// scanners and the word cache can load whole machine words anywhere. Its content is arbitrary.
const padding = windowBytes

// maxPooledBytes is the longest text whose scratch space is kept for the next one.
const maxPooledBytes = 1 << 20

func padded(b []byte) []byte { return slices.Grow(b, padding) }

// position says where a piece of text lies, which decides whether a space is put before it.
type position uint8

const (
	textStart  position = iota // at the start of the whole text
	pieceStart                 // after an added token or a split
	midPiece                   // after a cut between chunks
)

// encoder holds the output and scratch space of one call.
type encoder struct {
	*Tokenizer
	out     []uint32
	cache   *wordCache
	input   []byte
	buffers [][]byte // one for each normalizer, then one for each stage

	queued   []byte   // the text of the words that wait to be looked up together
	bounds   []uint32 // zero, then the end of each; an empty word stands for an added token
	addedIDs []uint32 // the added tokens among them, in reverse order once the lookup starts
	batch    probeBatch

	merger      merger
	holes       []hole
	laneKeys    [maxLanes]wordKey
	recentLanes [1024]uint8 // by a hash of the key; finds a word that is already waiting
}

// encodeChunk appends the ids of a whole text, or of a part of one that lies between two cuts.
func (t *Tokenizer) encodeChunk(dst []uint32, text string, first bool) []uint32 {
	e, _ := t.encoders.Get().(*encoder)
	if e == nil {
		e = &encoder{Tokenizer: t, buffers: make([][]byte, len(t.normalizers)+len(t.stages)), bounds: make([]uint32, 1, maxBatch+1)}
	}
	e.out, e.cache = dst, t.words.Load()
	at := midPiece
	if first {
		at = textStart
	}
	e.input = append(slices.Grow(e.input[:0], len(text)+padding), text...)
	e.splitAtAddedTokens(e.rawTokens, e.input, at, (*encoder).encodeSegment)
	e.flushWords()
	e.fillHoles()
	dst, e.out, e.cache = e.out, nil, nil
	if len(text) <= maxPooledBytes {
		t.encoders.Put(e)
	}
	return dst
}

// encodeSegment encodes the text between two raw added tokens.
func (e *encoder) encodeSegment(text []byte, at position) {
	for i, normalize := range e.normalizers {
		text = normalize(&e.buffers[i], text, at)
	}
	e.splitAtAddedTokens(e.normalizedTokens, text, at, (*encoder).encodeNormalized)
}

func (e *encoder) encodeNormalized(text []byte, at position) { e.runStage(0, text, at) }

// runStage passes a piece to the pre-tokenizer's stage number i, or to the model after the last.
func (e *encoder) runStage(i int, text []byte, at position) {
	switch {
	case len(text) == 0:
	case i < len(e.stages):
		e.stages[i](e, i+1, text, at)
	case e.wordModel != nil:
		e.out = e.wordModel.appendTokens(e.out, text)
	default:
		e.queueWords(text)
	}
}
