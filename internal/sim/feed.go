package sim

import (
	"bytes"
	"encoding/binary"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/kvrouter/kvrouter/internal/engine/zmq"
	"github.com/kvrouter/kvrouter/internal/sim/core"
	"github.com/kvrouter/kvrouter/internal/sim/wire"
)

const (
	topic = "kv"
	// maxDelayed batches can wait out a delay; beyond that the oldest leave early.
	maxDelayed = 100_000
)

// feed carries one rank's events out: over ZMQ, or into a buffer for the poll.
type feed struct {
	server  *Server
	encoder wire.Encoder // guarded by the rank's mutex
	poll    *wire.TRTLLM // the same encoder, if events are polled

	mu        sync.Mutex
	publisher *zmq.Publisher
	router    *zmq.Router
	sequence  uint64
	delayed   []message
	timer     *time.Timer
	kept      []message // for replay or for the poll
}

// message is a batch for ZMQ, or one event for the poll.
type message struct {
	sequence uint64
	payload  []byte
	due      time.Time
	faults   Faults // when it was made
}

func newFeed(p *process, rank int) *feed {
	config := &p.config
	f := &feed{server: p.Server, encoder: config.encoder(rank)}
	f.timer = time.AfterFunc(time.Hour, func() { f.enqueue(Faults{}) })
	if !config.usesZMQ() {
		f.poll, _ = f.encoder.(*wire.TRTLLM)
	}
	if f.poll != nil && !p.Faults().EventsOff {
		f.enqueue(Faults{}, f.poll.Created(config.CacheTokens/config.BlockSize, config.HostTokens/config.BlockSize)...)
	}
	return f
}

// publish is called with the rank's mutex held. The encoder sees every event,
// whatever the faults, because it follows the cache.
func (f *feed) publish(events []core.Event) {
	if f.encoder == nil {
		return
	}
	faults := f.server.Faults()
	silent := faults.SilentEvents || faults.EventsOff
	if f.poll != nil {
		next := f.poll.NextID
		if payloads := f.poll.EncodeJSON(events); silent {
			f.poll.NextID = next
		} else {
			f.enqueue(faults, payloads...)
		}
		return
	}
	if payload := f.encoder.Encode(unixSeconds(time.Now()), events); payload != nil && !silent {
		f.enqueue(faults, payload)
	}
}

func unixSeconds(t time.Time) float64 { return float64(t.UnixMicro()) / 1e6 }

// enqueue numbers the payloads, and sends all that is due.
func (f *feed) enqueue(faults Faults, payloads ...[]byte) {
	f.mu.Lock()
	defer f.mu.Unlock()
	now := time.Now()
	for _, payload := range payloads {
		if faults.GarbleEvents {
			payload = f.garble(payload)
		}
		f.delayed = append(f.delayed, message{f.sequence, payload, now.Add(faults.EventDelay), faults})
		f.sequence++
	}
	for len(f.delayed) > 0 {
		if wait := f.delayed[0].due.Sub(now); wait > 0 && len(f.delayed) <= maxDelayed {
			f.timer.Reset(wait)
			return
		}
		f.send(f.delayed[0])
		f.delayed[0], f.delayed = message{}, f.delayed[1:]
	}
}

func (f *feed) garble(payload []byte) []byte {
	if f.poll != nil { // the event's id stays readable
		id, _, _ := bytes.Cut(payload, []byte(","))
		return append(id, `,"data":"garbled"}`...)
	}
	return payload[:len(payload)/2]
}

func (f *feed) send(m message) {
	lost := m.faults.LoseEvents || m.faults.DropEvents && f.poll != nil
	switch {
	case lost && f.poll == nil:
		f.kept = nil
	case lost:
	default:
		if len(f.kept) == f.server.config.ReplayBuffer {
			f.kept[0], f.kept = message{}, f.kept[1:]
		}
		f.kept = append(f.kept, m)
		if f.publisher != nil && !m.faults.DropEvents {
			f.publisher.Publish([]byte(topic), sequenceFrame(m.sequence), m.payload)
		}
	}
}

func sequenceFrame(sequence uint64) []byte { return binary.BigEndian.AppendUint64(nil, sequence) }

// replay answers a request for every kept batch from a sequence on.
func (f *feed) replay(request [][]byte, reply func(frames ...[]byte) error) {
	if len(request) != 2 || len(request[1]) != 8 {
		return
	}
	start := binary.BigEndian.Uint64(request[1])
	f.mu.Lock()
	var batches []message
	if len(f.kept) > 0 {
		oldest := f.kept[0].sequence
		batches = slices.Clone(f.kept[min(max(start, oldest)-oldest, uint64(len(f.kept))):])
	}
	f.mu.Unlock()

	config := &f.server.config
	send := func(topic string, sequence uint64, payload []byte) error {
		if config.Engine == SGLang || config.Layout.IsArray() { // these leave the topic out
			return reply(nil, sequenceFrame(sequence), payload)
		}
		return reply(nil, []byte(topic), sequenceFrame(sequence), payload)
	}
	for _, m := range batches {
		if send(topic, m.sequence, m.payload) != nil {
			return
		}
	}
	_ = send("", math.MaxUint64, nil)
}

// drain hands the buffered events to a poll, and forgets them.
func (f *feed) drain() (events [][]byte) {
	if f.poll == nil {
		return nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, m := range f.kept {
		events = append(events, m.payload)
	}
	f.kept = nil
	return events
}

// setSockets binds the sockets that have an endpoint, and closes the others.
func (f *feed) setSockets(events, replay string) (err error) {
	f.mu.Lock()
	publisher, router := f.publisher, f.router
	f.mu.Unlock()
	// Unlocked, because closing waits for replays, which take the lock.
	if events == "" && publisher != nil {
		_, publisher = publisher.Close(), nil
	}
	if replay == "" && router != nil {
		_, router = router.Close(), nil
	}
	if replay != "" && router == nil {
		router, err = zmq.ListenRouter(replay, f.replay)
	}
	if events != "" && publisher == nil && err == nil {
		publisher, err = zmq.ListenPublisher(events)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.publisher, f.router = publisher, router
	return err
}

func (f *feed) subscribers() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.publisher == nil {
		return 0
	}
	return f.publisher.Subscribers()
}

func (f *feed) stop() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.delayed = nil
	f.timer.Stop()
}
