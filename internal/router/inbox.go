package router

import (
	"sync"

	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// An inbox past this weight drops what comes. That shows as a gap, which a snapshot fills.
const maxInboxWeight = 1 << 18

// inbox keeps one worker's messages in order, so that a busy worker holds up no other.
type inbox struct {
	mu       sync.Mutex
	agent    string // the only one listened to
	messages []message
	weight   int
	reading  bool
}

// A message is an update, or a heartbeat's position, which must not overtake the updates before it.
type message struct {
	index.Update
	isPosition bool
}

func position(number int, rank worker.Rank) message {
	return message{index.Update{RankID: index.RankID{Rank: number}, Epoch: rank.Epoch, Sequence: rank.Sequence}, true}
}

func (b *inbox) listenTo(agent string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.agent = agent
}

func (b *inbox) listensTo(agent string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.agent == agent
}

// post needs no lock but the inbox's own.
func (w *member) post(agent string, m message) {
	b := &w.inbox
	b.mu.Lock()
	defer b.mu.Unlock()
	if agent != b.agent || uint(m.Rank) >= uint(len(w.Ranks)) || b.weight > maxInboxWeight {
		return
	}
	b.messages, b.weight = append(b.messages, m), b.weight+m.Weight()
	if !b.reading {
		b.reading = true
		go w.readInbox()
	}
}

func (w *member) readInbox() {
	defer w.exitOnPanic()
	for b := &w.inbox; ; {
		b.mu.Lock()
		messages := b.messages
		b.messages, b.weight, b.reading = nil, 0, len(messages) > 0
		b.mu.Unlock()
		if len(messages) == 0 {
			return
		}
		for _, m := range messages {
			if follower := w.Ranks[m.Rank].Follower; m.isPosition {
				follower.Observe(m.Epoch, m.Sequence)
			} else {
				follower.Apply(m.Update)
			}
		}
	}
}
