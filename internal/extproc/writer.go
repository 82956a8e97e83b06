package extproc

import (
	"cmp"
	"net/http"
	"os"
	"slices"
	"strconv"
	"time"

	extprocv3 "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// maxHeldBytes bounds an answer that must go as one message. It fits the token ids of a query with millions of them.
const maxHeldBytes = 32 << 20

var errTooLarge = status.Errorf(codes.ResourceExhausted, "an answer that does not come through the gateway may have %d bytes", maxHeldBytes)

// responseWriter sends the client's answer. While a worker's response is passing the gateway, the answer is streamed in its place,
// whichever attempt it comes from. At other times the protocol takes only a whole answer, so it is held.
type responseWriter struct {
	*exchange
	header    http.Header
	status    int
	held      []byte
	streaming bool

	readDeadline *time.Timer
}

func (w *responseWriter) Header() http.Header { return w.header }

func (w *responseWriter) WriteHeader(status int) { w.status = cmp.Or(w.status, status) }

func (w *responseWriter) Write(data []byte) (int, error) {
	if err := w.FlushError(); err != nil {
		return 0, err
	}
	switch {
	case w.streaming:
		return len(data), w.sendBody(data)
	case len(w.held)+len(data) > maxHeldBytes:
		w.cancel(errTooLarge)
		return 0, errTooLarge
	}
	w.held = append(w.held, data...)
	return len(data), nil
}

// FlushError starts to stream if it can. http.ResponseController calls it.
func (w *responseWriter) FlushError() error {
	w.WriteHeader(http.StatusOK)
	if w.streaming || !w.response.hasBegun() || !w.response.hasBody {
		return nil
	}
	changes := mutation(w.response.header, w.header)
	if status := strconv.Itoa(w.status); status != w.response.pseudo[":status"] {
		set(changes, ":status", status)
	}
	reply := &extprocv3.ProcessingResponse_ResponseHeaders{ResponseHeaders: headersReply(changes)}
	held := w.held
	w.streaming, w.held = true, nil
	return cmp.Or(w.send(&extprocv3.ProcessingResponse{Response: reply}), w.sendBody(held))
}

// SetReadDeadline bounds the wait for the request's body. http.ResponseController calls it.
func (w *responseWriter) SetReadDeadline(deadline time.Time) error {
	if w.readDeadline != nil {
		w.readDeadline.Stop()
	}
	if request := w.request; !deadline.IsZero() {
		w.readDeadline = time.AfterFunc(time.Until(deadline), func() { request.abandon(os.ErrDeadlineExceeded) })
	}
	return nil
}

func (w *responseWriter) sendBody(data []byte) error {
	for piece := range slices.Chunk(data, maxChunkBytes) {
		if err := w.sendPiece(piece, false); err != nil {
			return err
		}
	}
	return nil
}

func (w *responseWriter) sendPiece(piece []byte, last bool) error {
	return w.send(&extprocv3.ProcessingResponse{Response: &extprocv3.ProcessingResponse_ResponseBody{ResponseBody: streamed(piece, last)}})
}

// finish ends the answer, once the handler has returned.
func (w *responseWriter) finish() error {
	_ = w.SetReadDeadline(time.Time{}) // it cannot fail
	if err := w.FlushError(); err != nil {
		return err
	}
	switch {
	case !w.streaming:
		w.header.Del("Content-Length") // the gateway frames it
		whole := &extprocv3.ImmediateResponse{
			Status: &typev3.HttpStatus{Code: typev3.StatusCode(w.status)}, Headers: mutation(nil, w.header), Body: w.held,
		}
		return w.send(&extprocv3.ProcessingResponse{Response: &extprocv3.ProcessingResponse_ImmediateResponse{ImmediateResponse: whole}})
	case w.response.hasEnded() && w.response.hasTrailers:
		reply := &extprocv3.ProcessingResponse_ResponseTrailers{ResponseTrailers: &extprocv3.TrailersResponse{}}
		return w.send(&extprocv3.ProcessingResponse{Response: reply})
	}
	return w.sendPiece(nil, true)
}
