// Package wire writes the events of a simulated cache in the formats of real
// engines. It shares no code with the router's decoders, which it exists to test.
//
// It is pure. An encoder serves one rank of one engine process, must see all
// its events in order, and is not safe for concurrent use.
package wire

import (
	"github.com/tinylib/msgp/msgp"

	"github.com/kvrouter/kvrouter/internal/sim/core"
)

// Encoder turns the events of a step into the payload of a ZMQ message.
type Encoder interface {
	// Encode returns nil if the engine would publish none of the events.
	Encode(unixSeconds float64, events []core.Event) []byte
}

// Layout is a generation of an engine's event format. Empty means Map.
type Layout string

// The layouts, newest first.
const (
	// Map is current: events are maps that show adapter and salt.
	Map Layout = "map"
	// MapNoAdapter is SGLang's before it named adapters.
	MapNoAdapter Layout = "map-no-adapter"
	// Array events show the salt, and in vLLM the adapter.
	Array Layout = "array"
	// ArrayNoSalt is the oldest: arrays with no sign of the salt.
	ArrayNoSalt Layout = "array-no-salt"
)

// IsArray reports whether events are arrays rather than maps.
func (l Layout) IsArray() bool { return l == Array || l == ArrayNoSalt }

// Hash is the form of the block hashes in events. Empty means an engine's first.
type Hash string

// vLLM's forms, and then TensorRT-LLM's.
const (
	Unsigned Hash = "unsigned"
	Signed   Hash = "signed"
	Bytes    Hash = "bytes"

	V1BlockKey    Hash = "v1_block_key"
	V2SHA256      Hash = "v2_sha256"
	V2SHA256Short Hash = "v2_sha256_64"
)

// batch builds a msgpack batch. Events are written field by field, and their
// length is filled in as they grow; none has more than 15 fields.
type batch struct {
	arrays bool
	events int
	header int // offset of the current event's length byte
	body   []byte
}

func (b *batch) begin(kind string) {
	b.events++
	b.header = len(b.body)
	if b.arrays {
		b.body = msgp.AppendArrayHeader(b.body, 0)
	} else {
		b.body = msgp.AppendMapHeader(b.body, 0)
	}
	b.field("type").text(kind)
}

func (b *batch) field(name string) *batch {
	b.body[b.header]++
	if !b.arrays {
		b.text(name)
	}
	return b
}

func (b *batch) null()             { b.body = msgp.AppendNil(b.body) }
func (b *batch) list(length int)   { b.body = msgp.AppendArrayHeader(b.body, uint32(length)) }
func (b *batch) unsigned(n uint64) { b.body = msgp.AppendUint64(b.body, n) }

// signed follows Python's encoders, which write what is not negative as unsigned.
func (b *batch) signed(n int64) {
	if n >= 0 {
		b.unsigned(uint64(n))
		return
	}
	b.body = msgp.AppendInt64(b.body, n)
}

// text writes nil for the empty string.
func (b *batch) text(s string) {
	if s == "" {
		b.null()
		return
	}
	b.body = msgp.AppendString(b.body, s)
}

func (b *batch) tokens(tokens []uint32) {
	b.list(len(tokens))
	for _, token := range tokens {
		b.unsigned(uint64(token))
	}
}

func (b *batch) adapterID(scope core.Scope) {
	if scope.Adapter == "" {
		b.null()
		return
	}
	b.unsigned(scope.AdapterID)
}

func (b *batch) payload(unixSeconds float64, rank int) []byte {
	if b.events == 0 {
		return nil
	}
	out := msgp.AppendArrayHeader(make([]byte, 0, len(b.body)+24), 3)
	out = msgp.AppendArrayHeader(msgp.AppendFloat64(out, unixSeconds), uint32(b.events))
	return msgp.AppendUint(append(out, b.body...), uint(rank))
}

// blockTokens returns the tokens of a store's i-th block, which may be short.
func blockTokens(event *core.Event, i, blockSize int) []uint32 {
	return event.Tokens[i*blockSize : min((i+1)*blockSize, len(event.Tokens))]
}
