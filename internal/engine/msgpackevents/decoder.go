// Package msgpackevents decodes the msgpack events that vLLM, SGLang and TensorRT-LLM
// publish over ZMQ. The three share one format, whose generations are told apart
// by the data and not by version numbers.
//
// A Decoder belongs to one goroutine at a time.
package msgpackevents

import (
	"bytes"
	"encoding/binary"
	"errors"

	"github.com/kvrouter/kvrouter/internal/engine"
)

// Decoder is an engine.Decoder.
type Decoder struct {
	// Adjust applies an engine's own meaning to each event, and reports whether to keep it. It may be nil.
	Adjust func(event *engine.Event, details Details, batch *engine.Batch) bool

	event engine.Event // kept here so that passing it to Adjust does not allocate
}

// Details is what an event says beyond engine.Event.
type Details struct {
	IsMap        bool // the newer layout
	HasExtraKeys bool
	AdapterID    uint64
	HasAdapterID bool
	HasOwner     bool // a storage backend sent it
}

// Decode reads a batch: a time, a list of events, and more that is not needed.
func (d *Decoder) Decode(payload []byte, batch *engine.Batch) error {
	batch.Reset()
	r := reader{data: payload}
	if r.list() < 2 {
		r.fail(errors.New("a batch is not a list of a time and events"))
	}
	batch.Time = r.seconds()
	for n := r.list(); n > 0 && r.err == nil; n-- {
		d.event = engine.Event{}
		parser := parser{reader: r, batch: batch, event: &d.event, firstMedia: -1}
		start, keep := r.data, parser.parse()
		switch r = parser.reader; {
		case r.err != nil:
		case !keep || d.Adjust != nil && !d.Adjust(&d.event, parser.details, batch):
			batch.Skipped++
		default:
			if d.event.Kind == engine.Removed && len(d.event.Hashes) == 1 {
				model := start[:len(start)-len(r.data)]
				n -= d.joinRemovals(&r, model, len(start)-parser.beforeHashes, len(start)-parser.afterHashes, n-1, batch)
			}
			batch.Events = append(batch.Events, d.event)
		}
	}
	d.event = engine.Event{} // or it would keep the batch's memory alive
	return r.err
}

// joinRemovals adds to the current removal those that follow it and differ only in
// their hash, and returns how many. An engine evicts block by block, and spells each out in full.
// Its list of one hash lies in model from listStart to hashEnd.
func (d *Decoder) joinRemovals(r *reader, model []byte, listStart, hashEnd, limit int, batch *engine.Batch) (joined int) {
	hashStart := listStart + 2
	switch list := model[listStart:hashEnd]; {
	case len(list) < 2+8 || list[0] != oneItemList || binary.BigEndian.Uint64(model[hashEnd-8:]) != d.event.Hashes[0]:
		return 0
	case list[1] == bin8Code:
		hashStart++ // its length
	case list[1] != uint64Code && list[1] != int64Code:
		return 0
	}
	if hashEnd-hashStart < 8 {
		return 0
	}
	for ; joined < limit && len(r.data) >= len(model); joined++ {
		next := r.data[:len(model)]
		if !bytes.Equal(next[:hashStart], model[:hashStart]) || !bytes.Equal(next[hashEnd:], model[hashEnd:]) {
			break
		}
		batch.Hashes, r.data = append(batch.Hashes, binary.BigEndian.Uint64(next[hashEnd-8:])), r.data[len(model):]
	}
	d.event.Hashes = batch.Hashes[len(batch.Hashes)-joined-1:]
	return joined
}
