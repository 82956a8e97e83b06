package fleet

import (
	"errors"
	"fmt"
	"sync"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/proto"

	"github.com/kvrouter/kvrouter/internal/fleet/fleetpb"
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

// publish queues a message, or drops it if NATS is away or too slow. It does not log, so callers may hold a lock.
func (c *Conn) publish(subject string, message proto.Message) { c.publishOr(subject, message, nil) }

// publishOr sends what shorten returns in place of a message that is over the server's limit. shorten may be nil.
func (c *Conn) publishOr(subject string, message proto.Message, shorten func(limit int) proto.Message) {
	if !c.Connected() {
		return
	}
	data, err := proto.Marshal(message)
	c.outbox.put(outgoing{subject: subject, data: data, encodeError: err, shorten: shorten}, len(data))
}

// report is publish for what an agent tells routers. If only this process's router can hear, it skips NATS and the encoding.
func (c *Conn) report(subject string, report *fleetpb.Report) {
	if c.soleRouter.Load() == nil {
		c.publish(subject, report)
	} else if update := report.GetUpdate(); update != nil {
		c.outbox.put(outgoing{report: report}, 8*len(update.Changes.Keys)+4*len(update.Changes.Shapes))
	} else {
		c.outbox.put(outgoing{report: proto.CloneOf(report)}, proto.Size(report)) // a status shares its lists with the agent
	}
}

func (c *Conn) handOver(report *fleetpb.Report) {
	defer c.logPanic()
	(*c.soleRouter.Load())(report)
}

// send empties the outbox until it is closed.
func (c *Conn) send() {
	defer close(c.outbox.drained)
	for open := true; open; {
		_, open = <-c.outbox.wake
		client := c.client.Load()
		for _, message := range c.outbox.take() {
			if message.report != nil {
				c.handOver(message.report)
			} else if message.encodeError != nil {
				c.complain("a message cannot be encoded", message.encodeError)
			} else if err := client.Publish(message.subject, message.data); errors.Is(err, nats.ErrMaxPayload) {
				c.sendShorter(client, &message)
			}
		}
	}
}

func (c *Conn) sendShorter(client *nats.Conn, message *outgoing) {
	limit, fate := int(client.MaxPayload()), "dropped"
	if message.shorten != nil {
		if data, err := proto.Marshal(message.shorten(limit)); err == nil && client.Publish(message.subject, data) == nil {
			fate = "sent in part"
		}
	}
	c.complain("a message is too large for NATS; raise its max_payload",
		fmt.Errorf("%d bytes, against a limit of %d, so it is %s", len(message.data), limit, fate))
}

// outbox stands between publishers and the client, whose Publish can wait for the network.
type outbox struct {
	wake, drained chan struct{}

	mu       sync.Mutex
	messages []outgoing
	bytes    int
	closed   bool
}

type outgoing struct {
	subject     string
	data        []byte
	encodeError error
	shorten     func(limit int) proto.Message
	report      *fleetpb.Report // instead of all these, for the sole router
}

func newOutbox() *outbox { return &outbox{wake: make(chan struct{}, 1), drained: make(chan struct{})} }

func (o *outbox) put(message outgoing, bytes int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.closed || o.bytes > maxOutboxBytes {
		return
	}
	o.messages, o.bytes = append(o.messages, message), o.bytes+bytes+envelopeBytes
	select {
	case o.wake <- struct{}{}:
	default:
	}
}

func (o *outbox) take() []outgoing {
	o.mu.Lock()
	defer o.mu.Unlock()
	messages := o.messages
	o.messages, o.bytes = nil, 0
	return messages
}

func (o *outbox) close() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.closed {
		o.closed = true
		close(o.wake)
	}
}
