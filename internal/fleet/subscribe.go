package fleet

import (
	"errors"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"
)

// A subscription outlasts the client that it is attached to. Conn.mu guards it.
type subscription struct {
	subject  string
	handle   nats.MsgHandler
	attached *nats.Subscription
}

func (s *subscription) attach(client *nats.Conn) (err error) {
	if s.attached, err = client.Subscribe(s.subject, s.handle); errors.Is(err, nats.ErrConnectionClosed) {
		return nil // its successor will take it
	}
	return err
}

// subscribe hands each message to handle, in order, until cancel is called. A panic costs that message only.
func subscribe[M any, P interface {
	*M
	proto.Message
}](c *Conn, subject string, handle func(message P, replyTo string)) (cancel func(), err error) {
	s := &subscription{subject: subject, handle: func(raw *nats.Msg) {
		defer c.survive()
		message := P(new(M))
		if err := proto.Unmarshal(raw.Data, message); err != nil {
			c.complain("a message on NATS cannot be read", err)
			return
		}
		handle(message, raw.Reply)
	}}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.subscriptions[s] = true
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.subscriptions, s)
		_ = s.attached.Unsubscribe() // it fails only if it is gone already
	}, s.attach(c.client.Load())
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
