package extproc

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net/http"

	extprocv3 "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
)

// A gateway's own answers, such as those of its rate limits and timeouts, pass the picker just as a worker's do.

var (
	errAnswered = errors.New("the gateway answered the request before a worker was picked")
	errNoAnswer = errors.New("the gateway could not connect to the worker, or lost the connection before any answer")
)

// Refused implements call.Gateway. An engine dates its responses, and Envoy dates its own only after the picker has seen them.
func (g *gateway) Refused(response *http.Response) bool {
	return response.StatusCode >= http.StatusMultipleChoices && response.Header.Get("Date") == ""
}

// reportsLostWorker recognizes the one refusal that is no policy of the gateway's, and so may be retried. An overflow is its circuit breaker.
func reportsLostWorker(response *http.Response) bool {
	body := bufio.NewReader(response.Body)
	response.Body = io.NopCloser(body)
	text, _ := body.Peek(256) // a shorter one will do
	return bytes.HasPrefix(text, []byte("upstream connect error")) && !bytes.Contains(text, []byte("overflow"))
}

// echo gives back, from its first message on, a response that the router has no part in. To close the stream would lose its body.
func (x *exchange) echo(message *extprocv3.ProcessingRequest) (err error) {
	x.stuck.Reset(x.config.Patience)
	for ; err == nil; message, err = x.stream.Recv() {
		reply, last := &extprocv3.ProcessingResponse{}, true
		switch m := message.GetRequest().(type) {
		case *extprocv3.ProcessingRequest_ResponseHeaders:
			reply.Response = &extprocv3.ProcessingResponse_ResponseHeaders{ResponseHeaders: headersReply(nil)}
			last = m.ResponseHeaders.GetEndOfStream()
		case *extprocv3.ProcessingRequest_ResponseBody:
			last = m.ResponseBody.GetEndOfStream()
			reply.Response = &extprocv3.ProcessingResponse_ResponseBody{ResponseBody: streamed(m.ResponseBody.GetBody(), last)}
		case *extprocv3.ProcessingRequest_ResponseTrailers:
			reply.Response = &extprocv3.ProcessingResponse_ResponseTrailers{ResponseTrailers: &extprocv3.TrailersResponse{}}
		default:
			continue
		}
		if err := x.stream.Send(reply); err != nil || last {
			return err
		}
	}
	return errHungUp
}
