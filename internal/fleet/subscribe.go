package fleet

import (
	"github.com/nats-io/nats.go"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"
)

// subscribe hands each message to handle, in order. A panic costs that message only.
func subscribe[M any, P interface {
	*M
	proto.Message
}](c *Conn, subject string, handle func(message P, replyTo string)) (*nats.Subscription, error) {
	return c.nats.Subscribe(subject, func(raw *nats.Msg) {
		defer c.survive()
		message := P(new(M))
		if err := proto.Unmarshal(raw.Data, message); err != nil {
			c.complain("a message on NATS cannot be read", err)
			return
		}
		handle(message, raw.Reply)
	})
}

func (c *Conn) survive() {
	if fault := recover(); fault != nil {
		c.log.Error("panic while handling a NATS message", zap.Any("panic", fault), zap.Stack("stack"))
	}
}

// A lane runs slow handlers off a subscription's goroutine, a bounded number at a time.
type lane chan struct{}

func (l lane) start(c *Conn, work func()) (started bool) {
	select {
	case l <- struct{}{}:
	default:
		return false
	}
	go func() {
		defer func() { <-l }()
		defer c.survive()
		work()
	}()
	return true
}
