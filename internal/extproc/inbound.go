package extproc

import (
	"cmp"
	"io"
	"net/http"
	"strconv"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	extprocv3 "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
)

// inbound is a request or a response as the gateway sends it. Its body is a pipe, so nothing is read
// from the gateway before the handler, which pays for the memory, asks for it.
type inbound struct {
	body   *io.PipeReader
	writer *io.PipeWriter

	begun    chan struct{} // closed once these are set
	header   http.Header
	pseudo   map[string]string // such as :path
	metadata *corev3.Metadata
	hasBody  bool

	ended       chan struct{} // closed once this is set
	hasTrailers bool
}

func newInbound() *inbound {
	in := &inbound{begun: make(chan struct{}), ended: make(chan struct{})}
	in.body, in.writer = io.Pipe()
	return in
}

func (in *inbound) begin(headers *extprocv3.HttpHeaders, metadata *corev3.Metadata) {
	in.header, in.pseudo, in.metadata, in.hasBody = http.Header{}, map[string]string{}, metadata, !headers.GetEndOfStream()
	for _, line := range headers.GetHeaders().GetHeaders() {
		name, value := line.GetKey(), cmp.Or(string(line.GetRawValue()), line.GetValue())
		if strings.HasPrefix(name, ":") {
			in.pseudo[name] = value
		} else {
			in.header.Add(name, value)
		}
	}
	if !in.hasBody {
		in.end()
	}
	close(in.begun)
}

// add waits until the piece has been read, or the body abandoned.
func (in *inbound) add(piece *extprocv3.HttpBody) error {
	if !in.hasBegun() || in.hasEnded() {
		return errOutOfOrder
	}
	if len(piece.GetBody()) > 0 {
		_, _ = in.writer.Write(piece.GetBody()) // what nobody wants is dropped
	}
	if piece.GetEndOfStream() {
		in.end()
	}
	return nil
}

func (in *inbound) addTrailers() error {
	if !in.hasBegun() || in.hasEnded() {
		return errOutOfOrder
	}
	in.hasTrailers = true
	in.end()
	return nil
}

func (in *inbound) end() {
	close(in.ended)
	_ = in.writer.Close() // it cannot fail
}

// abandon drops the rest of the body, and gives its reader the error.
func (in *inbound) abandon(err error) { _ = in.writer.CloseWithError(err) }

func (in *inbound) hasBegun() bool { return isClosed(in.begun) }
func (in *inbound) hasEnded() bool { return isClosed(in.ended) }

// contentLength is -1 if it is not known.
func (in *inbound) contentLength() int64 {
	if !in.hasBody {
		return 0
	}
	length, err := strconv.ParseUint(in.header.Get("Content-Length"), 10, 63)
	if err != nil {
		return -1
	}
	return int64(length)
}

func isClosed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}
