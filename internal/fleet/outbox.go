package fleet

import (
	"errors"
	"fmt"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/proto"

	"github.com/kvrouter/kvrouter/internal/index"
)

const (
	maxOutboxBytes = 32 << 20
	// Smaller messages than NATS allows keep one big update from delaying everyone's heartbeats.
	maxMessageBytes = 256 << 10
	// Room in a message for all but its keys.
	envelopeBytes = 512
)

// maxKeys is how many keys fit in one message, if each change counts as 4 more.
func (c *Conn) maxKeys() int {
	return max((int(c.maxPayload.Load())-envelopeBytes)/8, 2*index.AnchorStride)
}

// publish queues a message, or drops it if NATS is away or too slow.
func (c *Conn) publish(subject string, message proto.Message) {
	if !c.Connected() {
		return
	}
	data, err := proto.Marshal(message)
	if err != nil {
		c.complain("a message cannot be encoded", err)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed || c.outboxBytes > maxOutboxBytes {
		return
	}
	c.outbox, c.outboxBytes = append(c.outbox, &nats.Msg{Subject: subject, Data: data}), c.outboxBytes+len(data)+envelopeBytes
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

func (c *Conn) send() {
	defer close(c.drained)
	for open := true; open; {
		_, open = <-c.wake
		c.mu.Lock()
		messages := c.outbox
		c.outbox, c.outboxBytes = nil, 0
		c.mu.Unlock()
		for _, message := range messages {
			if err := c.nats.Publish(message.Subject, message.Data); errors.Is(err, nats.ErrMaxPayload) {
				c.complain("a message is too large for NATS; raise its max_payload",
					fmt.Errorf("%d bytes, against a limit of %d", len(message.Data), c.nats.MaxPayload()))
			}
		}
	}
}
