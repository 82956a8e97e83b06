package sim

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tinylib/msgp/msgp"

	"github.com/kvrouter/kvrouter/internal/engine/zmq"
	"github.com/kvrouter/kvrouter/internal/sim/wire"
)

func (w *testWorker) connected(conn *zmq.Conn, err error) *zmq.Conn {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	w.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// subscribe returns a connection to each rank, once all are heard.
func (w *testWorker) subscribe() (conns []*zmq.Conn) {
	for rank := range w.config.Ranks {
		events, _ := w.socketAddresses(rank, Faults{})
		conns = append(conns, w.connected(zmq.Subscribe(w.t.Context(), events)))
	}
	eventually(w.t, "the subscriptions arrive", func() bool { return w.Subscribers() == 1 })
	return conns
}

// hear checks the next batch's sequence, and part of its payload as JSON.
func (w *testWorker) hear(conn *zmq.Conn, sequence uint64, part string) {
	w.t.Helper()
	frames, err := conn.Receive()
	if err != nil || len(frames) != 3 {
		w.t.Fatalf("received %q, %v", frames, err)
	}
	var text bytes.Buffer
	if _, err := msgp.UnmarshalAsJSON(&text, frames[2]); err != nil {
		text.WriteString("undecodable")
	}
	if got := binary.BigEndian.Uint64(frames[1]); got != sequence || !strings.Contains(text.String(), part) {
		w.t.Fatalf("heard batch %d, %s; want %d with %s", got, &text, sequence, part)
	}
}

// replayed returns the sequences that a replay gives, and its frames in a message.
func (w *testWorker) replayed(from uint64) (sequences []uint64, layout int) {
	_, replay := w.socketAddresses(0, Faults{})
	conn := w.connected(zmq.DialDealer(w.t.Context(), replay))
	_ = conn.Send(nil, sequenceFrame(from))
	for {
		frames, err := conn.Receive()
		if err != nil {
			w.t.Fatal(err)
		}
		sequence := binary.BigEndian.Uint64(frames[len(frames)-2])
		if sequence == math.MaxUint64 {
			return sequences, len(frames)
		}
		sequences = append(sequences, sequence)
	}
}

func TestReplayGivesTheLatestBatchesInTheEnginesLayout(t *testing.T) {
	for _, c := range []struct {
		config Config
		frames int
	}{{Config{}, 4}, {Config{Layout: wire.Array}, 3}, {Config{Engine: SGLang}, 3}, {Config{Engine: TRTLLM, TRT: TRTConfig{ZMQ: true}}, 4}} {
		c.config.ReplayBuffer = 3
		w := start(t, c.config)
		for i := range 5 {
			w.warm(ids(100*i, 32))
		}
		for from, want := range map[uint64][]uint64{0: {2, 3, 4}, 4: {4}, math.MaxUint64: nil} {
			if got, frames := w.replayed(from); !slices.Equal(got, want) || frames != c.frames {
				t.Errorf("%s from %d: %v in %d frames, want %v in %d", w.Spec(), from, got, frames, want, c.frames)
			}
		}
	}
}

func TestEventFaultsShowOnTheWire(t *testing.T) {
	w := start(t, Config{})
	conn := w.subscribe()[0]
	for i, faults := range []Faults{{DropEvents: true}, {SilentEvents: true}, {EventDelay: 20 * time.Millisecond}, {GarbleEvents: true}, {}} {
		w.fail(faults)
		w.warm(ids(100*i, 20))
	}
	w.hear(conn, 1, "[200,")
	w.hear(conn, 2, "undecodable")
	w.hear(conn, 3, `{"type":"BlockStored"`)
	if got, _ := w.replayed(0); !slices.Equal(got, []uint64{0, 1, 2, 3}) {
		t.Errorf("replayed %v, want the dropped batch too", got)
	}
	w.fail(Faults{LoseEvents: true})
	w.warm(ids(500, 20))
	w.fail(Faults{})
	w.warm(ids(600, 20))
	w.hear(conn, 5, "[600,")
	if got, _ := w.replayed(0); !slices.Equal(got, []uint64{5}) {
		t.Errorf("replayed %v, want nothing before the loss", got)
	}
}

func TestSocketsCanBeSwitchedOffAndOn(t *testing.T) {
	w := start(t, Config{Name: "a"})
	spec, conn := w.Spec(), w.subscribe()[0]
	w.fail(Faults{NoReplay: true})
	w.expect("/kv_event_sources", nil, 200, `"replay_endpoint":null`)
	w.fail(Faults{EventsOff: true})
	if _, err := conn.Receive(); err == nil || w.expect("/kv_event_sources", nil, 200) != "{}" || w.Spec() != w.URL()+",name=a,engine=vllm" {
		t.Errorf("with events off: %v, %s", err, w.Spec())
	}
	w.fail(Faults{})
	conn = w.subscribe()[0]
	w.warm(ids(0, 20))
	if w.hear(conn, 0, "BlockStored"); w.Spec() != spec {
		t.Errorf("the spec went from %s to %s", spec, w.Spec())
	}
}

func TestAResetIsAnnouncedWithTheNextStep(t *testing.T) {
	w := start(t, Config{})
	conn := w.subscribe()[0]
	w.expect("/reset_prefix_cache", "", 200, `{"success":true}`)
	w.warm(ids(0, 20))
	w.hear(conn, 0, `[{"type":"AllBlocksCleared"},{"type":"BlockStored"`)
	w.ClearCache(0)
	w.hear(conn, 1, `[{"type":"AllBlocksCleared"}]`)
}

func TestRanksHaveTheirOwnCachesAndSurviveARestartOnTheSamePorts(t *testing.T) {
	for _, host := range []string{"127.0.0.1", "::1"} {
		address := net.JoinHostPort(host, "0")
		probe, err := new(net.ListenConfig).Listen(t.Context(), "tcp", address)
		if err != nil {
			t.Logf("no loopback on %s: %v", host, err)
			continue
		}
		_ = probe.Close()
		w, tokens := start(t, Config{Ranks: 3, Listen: address, AnyAdapterPath: true}), ids(0, 40)
		spec := w.Spec()
		w.header.Set("X-Data-Parallel-Rank", "2")
		for range 2 {
			conns := w.subscribe()
			w.expect("/v1/load_lora_adapter", object{"lora_name": "a", "lora_path": "a"}, 200)
			if w.warm(tokens) != 0 || w.Cached(tokens, Scope{Rank: 2}) != 32 || w.Cached(tokens, Scope{Rank: 1}) != 0 {
				t.Error("want a cold request that warms rank 2 alone")
			}
			w.hear(conns[2], 0, "],2]")
			if err := w.Restart(); err != nil || w.Spec() != spec {
				t.Fatalf("restart: %v, %s", err, w.Spec())
			}
			w.client.CloseIdleConnections()
		}
		w.header.Set("X-Data-Parallel-Rank", "3")
		w.expect("/v1/completions", object{"prompt": tokens}, 400, "out of range")
	}
}

func TestAPollDrainsABoundedBuffer(t *testing.T) {
	w := start(t, Config{Engine: TRTLLM, ReplayBuffer: 2})
	poll := func() string {
		return fmt.Sprint(decode[[]struct {
			ID   int `json:"event_id"`
			Data struct{ Type string }
		}](t, w.expect("/kv_cache_events", "", 200)))
	}
	got := poll() + poll()
	for i, faults := range []Faults{{}, {}, {SilentEvents: true}, {DropEvents: true}, {}} {
		w.fail(faults)
		w.warm(ids(100*i, 32))
	}
	if got += poll(); got != "[{0 {created}}][][{2 {stored}} {4 {stored}}]" {
		t.Errorf("polled %s", got)
	}
	w.fail(Faults{GarbleEvents: true})
	w.warm(ids(900, 32))
	w.expect("/kv_cache_events", "", 200, `[{"event_id":5,"data":"garbled"}]`)
}
