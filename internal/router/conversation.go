package router

import (
	"encoding/binary"
	"math/bits"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/kvrouter/kvrouter/internal/openai"
)

const (
	// stride is how many bytes of a bare prompt lie between two anchors: one for each bit of a mask.
	stride = 64
	// Of a longer bare prompt, only this much tells it from others.
	maxBareBytes = 4 << 20
	// A turn adds at least a token or a word, so "item 12" is no turn of "item 1".
	minTurnBytes = 4
	// maxHeirs is how many prompts take their side from one that they extend. With more, that one is a shared prefix and no turn.
	maxHeirs = 8
)

// conversation is what a request tells of the conversation that it belongs to. It holds hashes, or else a bare prompt.
type conversation struct {
	draw    uint64   // decides the side where none is remembered
	earlier []uint64 // the keys under which earlier turns may have noted their side, the surest first
	own     []uint64 // the keys under which this turn notes it; one for a bare prompt

	bare    []byte   // a prompt with no messages, whose turns are told by one extending another
	anchors []uint64 // the hash of bare up to each multiple of stride
}

func conversationOf(request *Request) *conversation {
	seed := xxh3.HashString(request.Tenant)
	var c conversation
	if request.Body != nil && request.Body.Endpoint == openai.Responses {
		if id, _ := openai.String(request.Body.Field("previous_response_id")); id != "" {
			c.draw = responseKey(request.Tenant, id)
			c.earlier = append(c.earlier, c.draw)
		}
	}
	switch {
	case request.Session != "":
		c.draw = xxh3.HashStringSeed(request.Session, ^seed)
		c.own, c.earlier = []uint64{c.draw}, append(c.earlier, c.draw)
	case c.earlier == nil && !c.readOpening(request.Body, seed):
		c.readBare(barePrompt(request), seed)
	}
	return &c
}

// readOpening has a first turn always draw anew, so that a common question follows a change of weights.
// Each key has a twin without the system prompt, for the conversations that change theirs.
func (c *conversation) readOpening(body *openai.Request, seed uint64) bool {
	if body == nil {
		return false
	}
	system, question, answer := xxh3.New(), xxh3.NewSeed(seed), xxh3.New()
	asked, answered := body.WriteOpening(system, question, answer)
	c.draw = mix(system.Sum64(), question.Sum64())
	c.own = []uint64{c.draw, question.Sum64()}
	if answered {
		c.own = []uint64{mix(c.draw, answer.Sum64()), mix(question.Sum64(), answer.Sum64())}
		c.earlier = []uint64{c.own[0], c.draw, c.own[1], question.Sum64()}
	}
	return asked
}

func (c *conversation) readBare(prompt []byte, seed uint64) {
	c.bare, c.anchors = prompt[:min(len(prompt), maxBareBytes)], []uint64{seed}
	for end := stride; end <= len(c.bare); end += stride {
		seed = xxh3.HashSeed(c.bare[end-stride:end], seed)
		c.anchors = append(c.anchors, seed)
	}
	c.draw = c.prefixKey(len(c.bare))
	c.own = []uint64{c.draw}
}

// barePrompt gives the same bytes for a query's token_ids or prompt as for a completion's.
func barePrompt(request *Request) (prompt []byte) {
	ids := request.TokenIDs
	if body := request.Body; body != nil {
		if text, ok := openai.String(body.Field("prompt")); ok {
			return []byte(text)
		}
		batch, ok := openai.TokenPrompts(body)
		if !ok || len(batch) == 0 {
			return slices.Concat(body.Field("prompt"), body.Field("messages"), body.Field("input"), body.Field("query"))
		}
		ids = batch[0]
	}
	for _, id := range ids[:min(len(ids), maxBareBytes/4)] {
		prompt = binary.LittleEndian.AppendUint32(prompt, id)
	}
	return prompt
}

func (c *conversation) prefixKey(length int) uint64 {
	return xxh3.HashSeed(c.bare[length-length%stride:length], c.anchors[length/stride])
}

func mix(a, b uint64) uint64 {
	var data [8]byte
	binary.LittleEndian.PutUint64(data[:], a)
	return xxh3.HashSeed(data[:], b)
}

// SideNote says which side a conversation is on. It holds no text.
type SideNote struct {
	Key, Side uint64
	// These are of a bare prompt: its last anchor, how many bytes follow that, and how many prompts have extended it.
	Anchor      uint64
	Tail, Heirs uint8
	Extends     bool // it took its side from a shorter one
}

// sideNotesKept is how many of the latest notes are sure to be found.
const sideNotesKept = 1 << 17

// sideMemory remembers the sides of conversations. Each choice has its own keys, mixed with its seed. It is not safe for concurrent use.
type sideMemory struct {
	notes recent[uint64, SideNote]
	tails recent[uint64, uint64] // by anchor, a bit for each Tail that a note has
}

func (m *sideMemory) put(note SideNote) {
	m.notes.put(note.Key, note, sideNotesKept)
	if note.Anchor != 0 {
		tails, _ := m.tails.get(note.Anchor)
		m.tails.put(note.Anchor, tails|1<<(note.Tail%stride), sideNotesKept)
	}
}

// find returns the note of an earlier turn.
func (m *sideMemory) find(c *conversation, seed uint64) (SideNote, bool) {
	for _, key := range c.earlier {
		if note, ok := m.notes.get(mix(key, seed)); ok {
			return note, true
		}
	}
	if own, _ := m.notes.get(mix(c.draw, seed)); own.Extends {
		return own, true
	}
	for i, anchor := range slices.Backward(c.anchors) {
		for tails, _ := m.tails.get(mix(anchor, seed)); tails != 0; {
			tail := bits.Len64(tails) - 1
			tails &^= 1 << tail
			if length := i*stride + tail; length+minTurnBytes <= len(c.bare) {
				note, ok := m.notes.get(mix(c.prefixKey(length), seed))
				if ok && note.Heirs < maxHeirs {
					return note, true
				}
			}
		}
	}
	return SideNote{}, false
}

// notesOf returns what is to be remembered of a turn that took a side.
func (m *sideMemory) notesOf(c *conversation, seed, side uint64) []SideNote {
	if c.anchors == nil {
		notes := make([]SideNote, len(c.own))
		for i, key := range c.own {
			notes[i] = SideNote{Key: mix(key, seed), Side: side}
		}
		return notes
	}
	note := SideNote{Key: mix(c.draw, seed), Side: side}
	known, _ := m.notes.get(note.Key)
	note.Anchor, note.Tail, note.Heirs = mix(c.anchors[len(c.anchors)-1], seed), uint8(len(c.bare)%stride), known.Heirs
	parent, extends := m.find(c, seed)
	note.Extends = extends
	if extends && !known.Extends {
		parent.Heirs++
		return []SideNote{note, parent}
	}
	return []SideNote{note}
}
