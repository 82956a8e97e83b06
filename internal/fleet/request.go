package fleet

import (
	"context"
	"errors"
	"net/http"

	"google.golang.org/protobuf/proto"

	"github.com/kvrouter/kvrouter/internal/fleet/fleetpb"
	"github.com/kvrouter/kvrouter/internal/openai"
)

var errNotConnected = errors.New("NATS is not connected")

func (c *Conn) request(ctx context.Context, subject string, request, reply proto.Message) error {
	if !c.Connected() {
		return errNotConnected
	}
	data, err := proto.Marshal(request)
	if err != nil {
		return err
	}
	answer, err := c.client.Load().RequestWithContext(ctx, subject, data)
	if err != nil {
		return err
	}
	return proto.Unmarshal(answer.Data, reply)
}

var errBusy = openai.Refuse(http.StatusServiceUnavailable, "busy", "too many calls are open; try again")

func encodeRefusal(err error) *fleetpb.Refusal {
	if err == nil {
		return nil
	}
	refusal := openai.AsError(err)
	return &fleetpb.Refusal{Status: uint32(refusal.Status), Code: refusal.Code, Message: validText(refusal.Message)}
}

func decodeRefusal(refusal *fleetpb.Refusal) error {
	if refusal == nil {
		return nil
	}
	status := int(refusal.Status)
	if status < http.StatusBadRequest || status > 599 {
		status = http.StatusBadGateway
	}
	return &openai.Error{Status: status, Code: refusal.Code, Message: refusal.Message}
}
