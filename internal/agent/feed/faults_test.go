package feed

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/engine"
)

// storm drives a feed through a link that loses, repeats and reorders, with replays that are slow, break off or stop for a while.
type storm struct {
	*rig
	random   *rand.Rand
	cache    [6]int            // how many blocks of each prompt the engine holds
	past     map[uint64][6]int // by the digest of the batch that left it so
	buffer   int
	inFlight []engine.Message

	replaying bool
	replies   []engine.Message
}

const longest = 80

func (s *storm) work() {
	prompt, length := s.random.IntN(len(s.cache)), s.random.IntN(longest)
	event := removed(prompt, length, s.cache[prompt])
	if length > s.cache[prompt] {
		event = stored(prompt, s.cache[prompt], length)
	}
	if s.cache[prompt] = length; s.random.IntN(60) == 0 {
		event, s.cache = []any{"AllBlocksCleared"}, [6]int{}
	}
	message := s.emit(event)
	s.inFlight, s.past[digestOf(message)] = append(s.inFlight, message), s.cache
	s.oldest = max(0, len(s.log)-s.buffer)
}

func (s *storm) carry() {
	if len(s.inFlight) == 0 {
		return
	}
	i := s.random.IntN(min(3, len(s.inFlight)))
	roll := s.random.IntN(40)
	if roll > 0 {
		s.deliver(s.inFlight[i])
	}
	if roll < 36 {
		s.inFlight = slices.Delete(s.inFlight, i, i+1)
	}
}

func (s *storm) replayStep() {
	switch {
	case !s.replaying:
		var from uint64
		from, s.replaying = s.StartReplay(s.now)
		s.replies = s.kept(from)
	case len(s.replies) == 0:
		s.endReplay(true)
	case s.random.IntN(100) == 0 || !s.Replayed(s.now, s.replies[0]):
		s.endReplay(false)
	default:
		s.replies = s.replies[1:]
	}
}

func (s *storm) endReplay(complete bool) {
	s.ReplayEnded(s.now, complete)
	s.replaying = false
}

// interrupt breaks the subscription, and meanwhile may restart the engine or the agent.
func (s *storm) interrupt() {
	s.Disconnected()
	same := s.random.IntN(2) == 0
	switch checkpoint := s.Checkpoint(); s.random.IntN(3) {
	case 0:
		s.restartEngine()
		s.cache, same = [6]int{}, false
	case 1:
		if s.Feed, s.replaying, same = New(s.config), false, false; checkpoint != nil {
			s.reborn(checkpoint)
		}
	}
	for range s.random.IntN(1 << s.random.IntN(7)) {
		s.work()
	}
	s.inFlight = nil
	s.Connected(s.now, same)
}

// checkAtCursor compares the index with what the engine held after the last batch that the feed took.
func (s *storm) checkAtCursor() {
	digest, applied := s.digestAt(s.next - 1)
	if !applied {
		return
	}
	s.resync()
	doubt := s.State().Doubt
	for prompt, want := range s.past[digest] {
		if got := s.held(prompt, longest); got > want || doubt == None && got != want {
			s.Fatalf("after batch %d, prompt %d: %d blocks with doubt %d, and the engine had %d", s.next-1, prompt, got, doubt, want)
		}
	}
}

func TestAfterAnyFaultsTheIndexNeverClaimsTooMuchAndExactIsExact(t *testing.T) {
	exact := 0
	const seeds = 240
	for seed := range uint64(seeds) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			s := &storm{rig: newRig(t, seed%3 > 0).connect(), random: rand.New(rand.NewPCG(seed, 1)), buffer: []int{0, 10, 1 << 20}[seed%3]}
			s.past = map[uint64][6]int{}
			for range 400 {
				switch roll := s.random.IntN(100); {
				case roll < 20:
					s.work()
				case roll < 50:
					s.carry()
				case roll < 90:
					s.replayStep()
				case roll < 92:
					s.endReplay(false)
					s.outage()
				case roll < 99:
					s.now = s.now.Add(time.Duration(s.random.IntN(60)) * time.Millisecond)
					s.Tick(s.now)
				default:
					s.interrupt()
				}
				if !s.replaying { // a replay's changes are published when it ends
					s.checkAtCursor()
				}
			}
			s.endReplay(false)
			if !s.config.Replays { // only a later batch can show that one was lost
				s.deliver(s.emit())
			}
			s.wait(5 * time.Second)
			s.resync()
			doubt := s.State().Doubt
			for prompt, want := range s.cache {
				if got := s.held(prompt, longest); got > want || doubt == None && got != want {
					t.Fatalf("prompt %d: %d blocks with doubt %d, and the engine has %d", prompt, got, doubt, want)
				}
			}
			if doubt == None {
				exact++
			} else if seed%3 == 2 {
				t.Fatalf("doubt %d, though the engine keeps all its history", doubt)
			}
		})
	}
	t.Logf("%d of %d runs ended exact", exact, seeds)
}
