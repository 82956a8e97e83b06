package gateway

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	filterv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ext_proc/v3"
	ext "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/kvrouter/kvrouter/test/rig"
)

const destinationKey = "x-gateway-destination-endpoint"

// envoy is a proxy that treats its picker as Envoy does with both bodies FULL_DUPLEX_STREAMED. It sends a body in
// pieces without waiting for a reply, keeps no copy of it, and forwards what comes back with no length.
type envoy struct {
	subset   any    // the hint, if not nil
	divertTo string // where it sends every request, whatever was picked
	trailers bool   // both bodies end with trailers
	buffered bool   // it names a body mode that the picker cannot use
	refuses  int    // the status with which a later filter answers, if not 0
	older    bool   // it names no modes

	t        *testing.T
	picker   ext.ExternalProcessorClient
	upstream http.RoundTripper
}

func dial(t *testing.T, r *rig.Router, transport credentials.TransportCredentials) *grpc.ClientConn {
	t.Helper()
	conn, err := grpc.NewClient(r.PickerAddress, grpc.WithTransportCredentials(transport))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return conn
}

// before starts the proxy, and returns a client whose requests go through it.
func (e envoy) before(t *testing.T, r *rig.Router) rig.Client {
	e.t, e.upstream = t, &http.Transport{DisableKeepAlives: true, DisableCompression: true}
	e.picker = ext.NewExternalProcessorClient(dial(t, r, insecure.NewCredentials()))
	server := httptest.NewServer(&e)
	t.Cleanup(server.Close)
	client := r.Client
	client.URL = server.URL
	return client
}

// passage is one request's stream to the picker.
type passage struct {
	*envoy
	stream ext.ExternalProcessor_ProcessClient

	mu             sync.Mutex // of sends, and these
	closed         bool
	responseHeader http.Header
}

func (p *passage) send(message *ext.ProcessingRequest) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.closed {
		_ = p.stream.Send(message) // a failure shows in Recv
	}
}

func (p *passage) hangUp() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	_ = p.stream.CloseSend()
}

func (e *envoy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel() // which is how a stream ends after a success too
	stream, err := e.picker.Process(ctx)
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	p := &passage{envoy: e, stream: stream}
	body, _ := io.ReadAll(r.Body)
	defer context.AfterFunc(r.Context(), p.hangUp)()
	r.Header.Set("X-Forwarded-Proto", "http")
	p.sendRequest(r, body)
	if request := p.receiveRequest(ctx, w, r); request != nil {
		go p.forward(request, cancel)
		p.receiveResponse(w)
	}
}

func (p *passage) sendRequest(r *http.Request, body []byte) {
	mode := filterv3.ProcessingMode_FULL_DUPLEX_STREAMED
	if p.buffered {
		mode = filterv3.ProcessingMode_BUFFERED
	}
	headers := headersOf(r.Header, len(body) == 0, ":method", r.Method, ":path", r.RequestURI, ":authority", r.Host)
	first := &ext.ProcessingRequest{Request: &ext.ProcessingRequest_RequestHeaders{RequestHeaders: headers}}
	if !p.older {
		first.ProtocolConfig = &ext.ProtocolConfiguration{RequestBodyMode: mode, ResponseBodyMode: mode}
	}
	if p.subset != nil {
		first.MetadataContext = metadataOf("envoy.lb.subset_hint", destinationKey+"-subset", p.subset)
	}
	p.send(first)
	if len(body) == 0 {
		return
	}
	for piece := range slices.Chunk(body, len(body)/3+1) {
		p.send(&ext.ProcessingRequest{Request: &ext.ProcessingRequest_RequestBody{RequestBody: &ext.HttpBody{Body: piece}}})
	}
	if p.trailers {
		p.send(&ext.ProcessingRequest{Request: &ext.ProcessingRequest_RequestTrailers{RequestTrailers: &ext.HttpTrailers{}}})
	} else {
		p.send(&ext.ProcessingRequest{Request: &ext.ProcessingRequest_RequestBody{RequestBody: &ext.HttpBody{EndOfStream: true}}})
	}
}

// receiveHeaders returns nil if the client has been answered instead.
func (p *passage) receiveHeaders(w http.ResponseWriter) *ext.ProcessingResponse {
	reply, err := p.stream.Recv()
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return nil
	}
	if whole := reply.GetImmediateResponse(); whole != nil {
		mutate(w.Header(), whole.Headers)
		w.WriteHeader(int(whole.Status.Code))
		_, _ = w.Write(whole.Body)
		return nil
	}
	return reply
}

// receiveBody reports whether the body came to its end.
func (p *passage) receiveBody(take func([]byte)) bool {
	for {
		reply, err := p.stream.Recv()
		if err != nil || reply.GetRequestTrailers() != nil || reply.GetResponseTrailers() != nil {
			return err == nil
		}
		piece := cmp.Or(reply.GetRequestBody(), reply.GetResponseBody()).GetResponse().GetBodyMutation().GetStreamedResponse()
		if piece == nil || len(piece.Body) > 64<<10 || (piece.EndOfStream && p.trailers) {
			p.t.Errorf("in a body came %.200v", reply.String())
			return false
		}
		if take(piece.Body); piece.EndOfStream {
			return true
		}
	}
}

func (p *passage) receiveRequest(ctx context.Context, w http.ResponseWriter, r *http.Request) *http.Request {
	reply := p.receiveHeaders(w)
	if reply == nil {
		return nil
	}
	header := r.Header.Clone()
	mutate(header, reply.GetRequestHeaders().GetResponse().GetHeaderMutation())
	picked := reply.GetDynamicMetadata().GetFields()["envoy.lb"].GetStructValue().GetFields()[destinationKey].GetStringValue()
	if picked == "" || !slices.Equal(header.Values(destinationKey), []string{picked}) || header.Get("X-Forwarded-Proto") == "" {
		p.t.Errorf("the metadata names %q, and the headers are %v", picked, header)
	}
	var body bytes.Buffer
	if r.ContentLength != 0 && !p.receiveBody(func(piece []byte) { body.Write(piece) }) {
		panic(http.ErrAbortHandler)
	}
	target := "http://" + cmp.Or(p.divertTo, picked) + cmp.Or(header.Get(":path"), r.RequestURI)
	request, _ := http.NewRequestWithContext(ctx, r.Method, target, io.MultiReader(&body))
	header.Del(":path")
	request.Header = header
	return request
}

func ownAnswer(status int, text string) *http.Response {
	return &http.Response{StatusCode: status, Header: http.Header{"Content-Type": {"text/plain"}}, Body: io.NopCloser(strings.NewReader(text))}
}

// forward resets the stream if the worker breaks off its answer.
func (p *passage) forward(request *http.Request, reset func()) {
	response, err := ownAnswer(p.refuses, "the gateway's policy"), error(nil)
	if p.refuses == 0 {
		response, err = p.upstream.RoundTrip(request) //nolint:bodyclose // deferred below
	}
	if err != nil {
		response, err = ownAnswer(http.StatusServiceUnavailable, "upstream connect error or disconnect/reset before headers. reset reason: connection termination"), nil
	}
	defer response.Body.Close()
	response.Header.Set(":status", strconv.Itoa(response.StatusCode))
	headers := headersOf(response.Header, false)
	p.mu.Lock()
	p.responseHeader = response.Header
	p.mu.Unlock()
	p.send(&ext.ProcessingRequest{
		Request:         &ext.ProcessingRequest_ResponseHeaders{ResponseHeaders: headers},
		MetadataContext: metadataOf("envoy.lb", destinationKey+"-served", request.URL.Host),
	})
	for buffer := make([]byte, 100); err == nil; { // small, so that events are split
		var n int
		n, err = response.Body.Read(buffer)
		p.send(&ext.ProcessingRequest{Request: &ext.ProcessingRequest_ResponseBody{ResponseBody: &ext.HttpBody{Body: buffer[:n]}}})
	}
	switch {
	case !errors.Is(err, io.EOF):
		reset()
	case p.trailers:
		p.send(&ext.ProcessingRequest{Request: &ext.ProcessingRequest_ResponseTrailers{ResponseTrailers: &ext.HttpTrailers{}}})
	default:
		p.send(&ext.ProcessingRequest{Request: &ext.ProcessingRequest_ResponseBody{ResponseBody: &ext.HttpBody{EndOfStream: true}}})
	}
}

func (p *passage) receiveResponse(w http.ResponseWriter) {
	reply := p.receiveHeaders(w)
	if reply == nil {
		return
	}
	p.mu.Lock()
	header := p.responseHeader
	p.mu.Unlock()
	mutate(header, reply.GetResponseHeaders().GetResponse().GetHeaderMutation())
	status, _ := strconv.Atoi(header.Get(":status"))
	header.Del(":status")
	header.Del("Content-Length")
	maps.Copy(w.Header(), header)
	w.WriteHeader(status)
	if !p.receiveBody(func(piece []byte) {
		_, _ = w.Write(piece)
		w.(http.Flusher).Flush()
	}) {
		panic(http.ErrAbortHandler)
	}
}

func headersOf(header http.Header, ends bool, pseudo ...string) *ext.HttpHeaders {
	lines := &corev3.HeaderMap{}
	for name, values := range header {
		for _, value := range values {
			pseudo = append(pseudo, strings.ToLower(name), value)
		}
	}
	for pair := range slices.Chunk(pseudo, 2) {
		lines.Headers = append(lines.Headers, &corev3.HeaderValue{Key: pair[0], RawValue: []byte(pair[1])})
	}
	return &ext.HttpHeaders{Headers: lines, EndOfStream: ends}
}

func metadataOf(namespace, key string, value any) *corev3.Metadata {
	fields, _ := structpb.NewStruct(map[string]any{key: value})
	return &corev3.Metadata{FilterMetadata: map[string]*structpb.Struct{namespace: fields}}
}

func mutate(header http.Header, changes *ext.HeaderMutation) {
	for _, name := range changes.GetRemoveHeaders() {
		header.Del(name)
	}
	for _, option := range changes.GetSetHeaders() {
		if option.AppendAction == corev3.HeaderValueOption_OVERWRITE_IF_EXISTS_OR_ADD {
			header.Del(option.Header.Key)
		}
		header.Add(option.Header.Key, string(option.Header.RawValue))
	}
}
