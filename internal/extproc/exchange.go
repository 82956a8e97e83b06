package extproc

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	filterv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ext_proc/v3"
	extprocv3 "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/openai"
)

var (
	errOutOfOrder = status.Error(codes.InvalidArgument, "the gateway's messages are out of order; it must send both headers and both bodies")
	errHungUp     = status.Error(codes.Canceled, "the gateway gave the request up")
	errCutOff     = status.Error(codes.Aborted, "the answer broke off")
)

// An exchange is one stream: a request and its response, as they pass the gateway.
type exchange struct {
	config *Config
	stream extprocv3.ExternalProcessor_ProcessServer
	ctx    context.Context
	cancel context.CancelCauseFunc
	stuck  *time.Timer // runs while the gateway owes the first message, or a send waits

	request, response *inbound
	picked            atomic.Bool                  // the gateway has been told where to send the request
	ownAnswer         *extprocv3.ProcessingRequest // set before ctx ends with errAnswered
}

func newExchange(stream extprocv3.ExternalProcessor_ProcessServer, config *Config) *exchange {
	x := &exchange{config: config, stream: stream, stuck: time.NewTimer(config.Patience), request: newInbound(), response: newInbound()}
	x.ctx, x.cancel = context.WithCancelCause(stream.Context())
	context.AfterFunc(x.ctx, func() {
		x.request.abandon(x.ctx.Err())
		x.response.abandon(x.ctx.Err())
	})
	return x
}

// serve returns the status of the stream. A gateway takes a clean end as leave to go on by itself, so that needs a whole answer.
func (x *exchange) serve() (err error) {
	first, err := x.stream.Recv()
	x.stuck.Stop()
	switch {
	case err != nil:
		return errHungUp
	case first.GetResponseHeaders() != nil: // an earlier filter has answered
		return x.echo(first)
	case first.GetRequestHeaders() == nil:
		return errOutOfOrder
	}
	x.request.begin(first.GetRequestHeaders(), first.GetMetadataContext())
	go func() {
		if err := x.receive(); err != nil {
			x.cancel(err)
		}
	}()
	defer func() {
		if recover() != nil { // which is how the handler breaks a connection; it has logged any other cause
			err = errCutOff
		}
	}()
	w := &responseWriter{exchange: x, header: http.Header{}}
	if request, refusal := x.newRequest(first.GetProtocolConfig()); refusal != nil {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(refusal.Kind.HTTPStatus())
		_, _ = w.Write(openai.ErrorBody(refusal, "")) // finish reports a failure
	} else {
		x.config.Handler.ServeHTTP(w, request)
	}
	if err := w.finish(); !errors.Is(err, errAnswered) {
		return err
	}
	return x.echo(x.ownAnswer)
}

// newRequest returns the client's request. A gateway that does not name its modes is taken to follow the picker's protocol.
func (x *exchange) newRequest(modes *extprocv3.ProtocolConfiguration) (*http.Request, *apierror.Error) {
	const needed = filterv3.ProcessingMode_FULL_DUPLEX_STREAMED
	if modes != nil && (modes.GetRequestBodyMode() != needed || modes.GetResponseBodyMode() != needed) {
		return nil, apierror.New(apierror.Internal, "gateway_misconfigured", "the gateway's ext_proc body modes are %v and %v, and both must be %v",
			modes.GetRequestBodyMode(), modes.GetResponseBodyMode(), needed)
	}
	in := x.request
	target, err := url.ParseRequestURI(in.pseudo[":path"])
	if err != nil {
		return nil, apierror.New(apierror.BadInput, "invalid_request", "the request's path %.200q is not valid", in.pseudo[":path"])
	}
	request := &http.Request{
		Method: in.pseudo[":method"], URL: target, RequestURI: in.pseudo[":path"], Host: in.pseudo[":authority"],
		Header: in.header.Clone(), Body: in.body, ContentLength: in.contentLength(),
	}
	return request.WithContext(call.WithGateway(x.ctx, &gateway{exchange: x})), nil
}

// receive hands on the gateway's messages. Only a response's end shows success: a stream itself ends in the same ways after a failure.
func (x *exchange) receive() error {
	for {
		message, err := x.stream.Recv()
		switch {
		case errors.Is(err, io.EOF) && x.response.hasEnded():
			return nil
		case err != nil:
			return errHungUp
		}
		switch m := message.GetRequest().(type) {
		case *extprocv3.ProcessingRequest_RequestBody:
			err = x.request.add(m.RequestBody)
		case *extprocv3.ProcessingRequest_RequestTrailers:
			err = x.request.addTrailers()
		case *extprocv3.ProcessingRequest_ResponseHeaders:
			if !x.picked.Load() {
				x.ownAnswer = message
				return errAnswered
			}
			if x.response.hasBegun() {
				return errOutOfOrder
			}
			x.response.begin(m.ResponseHeaders, message.GetMetadataContext())
		case *extprocv3.ProcessingRequest_ResponseBody:
			err = x.response.add(m.ResponseBody)
		case *extprocv3.ProcessingRequest_ResponseTrailers:
			err = x.response.addTrailers()
		default:
			err = errOutOfOrder
		}
		if err != nil {
			return err
		}
	}
}

func (x *exchange) send(message *extprocv3.ProcessingResponse) error {
	if x.ctx.Err() != nil {
		return context.Cause(x.ctx)
	}
	x.stuck.Reset(x.config.Patience)
	defer x.stuck.Stop()
	err := x.stream.Send(message)
	if err != nil {
		x.cancel(err) // so that no worker is blamed
	}
	return err
}

// maxChunkBytes keeps a message under the 64 KiB that some gateways take.
const maxChunkBytes = 62_000

// streamed is a piece of a body. The gateway keeps no copy, so it forwards these and nothing else.
func streamed(data []byte, last bool) *extprocv3.BodyResponse {
	piece := &extprocv3.BodyMutation_StreamedResponse{StreamedResponse: &extprocv3.StreamedBodyResponse{Body: data, EndOfStream: last}}
	return &extprocv3.BodyResponse{Response: &extprocv3.CommonResponse{BodyMutation: &extprocv3.BodyMutation{Mutation: piece}}}
}
