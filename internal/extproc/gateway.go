package extproc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strconv"
	"strings"

	extprocv3 "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"google.golang.org/protobuf/types/known/structpb"
)

// The protocol's names.
const (
	balancerNamespace = "envoy.lb"
	destinationKey    = "x-gateway-destination-endpoint"
	servedKey         = "x-gateway-destination-endpoint-served"
	subsetNamespace   = "envoy.lb.subset_hint"
	subsetKey         = "x-gateway-destination-endpoint-subset"
)

// gateway is a call.Gateway that sends a request by answering the gateway's messages with it.
type gateway struct {
	*exchange
	destination netip.AddrPort
}

func (in *inbound) hint(namespace, key string) *structpb.Value {
	return in.metadata.GetFilterMetadata()[namespace].GetFields()[key]
}

// Subset reads a list, or one string with commas. An address with no port allows all its ports.
func (g *gateway) Subset() func(workerURL string) bool {
	hint := g.request.hint(subsetNamespace, subsetKey)
	if hint == nil {
		return nil
	}
	allowed := map[netip.AddrPort]bool{}
	for _, item := range append([]*structpb.Value{hint}, hint.GetListValue().GetValues()...) {
		for text := range strings.SplitSeq(item.GetStringValue(), ",") {
			if endpoint, ok := parseEndpoint(text); ok {
				allowed[endpoint] = true
			}
		}
	}
	return func(workerURL string) bool {
		endpoint := endpointOf(workerURL)
		return allowed[endpoint] || allowed[netip.AddrPortFrom(endpoint.Addr(), 0)]
	}
}

// Diverted implements call.Gateway.
func (g *gateway) Diverted() (endpoint string, isAt func(workerURL string) bool) {
	served, ok := parseEndpoint(g.response.hint(balancerNamespace, servedKey).GetStringValue())
	if !ok || served == g.destination {
		return "", nil
	}
	return served.String(), func(workerURL string) bool { return endpointOf(workerURL) == served }
}

// parseEndpoint gives port 0 to an address that has none.
func parseEndpoint(text string) (netip.AddrPort, bool) {
	text = strings.TrimSpace(text)
	if address, err := netip.ParseAddr(strings.Trim(text, "[]")); err == nil {
		return netip.AddrPortFrom(address, 0), true
	}
	endpoint, err := netip.ParseAddrPort(text)
	return endpoint, err == nil
}

// endpointOf returns one that is not valid for a worker which is known by a name.
func endpointOf(workerURL string) netip.AddrPort {
	target, err := url.Parse(workerURL)
	if err != nil {
		return netip.AddrPort{}
	}
	address, _ := netip.ParseAddr(target.Hostname())
	return netip.AddrPortFrom(address, portOf(target))
}

func portOf(target *url.URL) uint16 {
	port, _ := net.LookupPort("tcp", cmp.Or(target.Port(), target.Scheme)) // a worker's scheme is http or https
	return uint16(port)
}

// Transport implements call.Gateway.
func (g *gateway) Transport() http.RoundTripper { return g.config.Authorize(g) }

// RoundTrip has the gateway send the request, and returns its response.
func (g *gateway) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx, in := request.Context(), g.response
	context.AfterFunc(ctx, func() { in.abandon(context.Cause(ctx)) })
	if err := g.resolve(ctx, request.URL); err != nil {
		return nil, err
	}
	// The reply to the headers waits for the body's end, as the protocol has it.
	g.request.abandon(io.ErrClosedPipe)
	g.stuck.Reset(g.config.Patience) // this wait is for the client, and must not end in the worker's deadline
	unended := await(ctx, g.request.ended)
	g.stuck.Stop()
	if unended != nil {
		return nil, unended
	}
	g.picked.Store(true)
	if err := g.sendHeaders(request); err != nil {
		return nil, err
	}
	if err := g.sendBody(cmp.Or[io.ReadCloser](request.Body, http.NoBody)); err != nil {
		return nil, err
	}
	if err := await(ctx, in.begun); err != nil {
		return nil, err
	}
	status, err := strconv.Atoi(in.pseudo[":status"])
	if err != nil {
		g.cancel(errOutOfOrder)
		return nil, err
	}
	response := &http.Response{StatusCode: status, Header: in.header.Clone(), Body: in.body, ContentLength: in.contentLength(), Request: request}
	if g.Refused(response) && reportsLostWorker(response) {
		return nil, errNoAnswer
	}
	return response, nil
}

// resolve finds the destination, since the protocol takes no names.
func (g *gateway) resolve(ctx context.Context, target *url.URL) error {
	addresses, err := net.DefaultResolver.LookupNetIP(ctx, "ip", target.Hostname())
	if err != nil {
		return fmt.Errorf("a gateway needs the worker's IP address: %w", err)
	}
	g.destination = netip.AddrPortFrom(addresses[0].Unmap(), portOf(target))
	return nil
}

func await(ctx context.Context, signal <-chan struct{}) error {
	select {
	case <-signal:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// sendHeaders names one endpoint and no fallbacks, which some of Envoy's clusters answer with 503.
func (g *gateway) sendHeaders(request *http.Request) error {
	destination, header := g.destination.String(), request.Header.Clone()
	header.Set(destinationKey, destination)
	if request.ContentLength > 0 {
		header.Set("Content-Length", strconv.FormatInt(request.ContentLength, 10))
	}
	has := g.request.header.Clone()
	has.Del(destinationKey) // it is always set, whatever the client sent
	changes := mutation(has, header)
	if path := request.URL.RequestURI(); path != g.request.pseudo[":path"] {
		set(changes, ":path", path)
	}
	choice := &structpb.Struct{Fields: map[string]*structpb.Value{destinationKey: structpb.NewStringValue(destination)}}
	return g.send(&extprocv3.ProcessingResponse{
		Response:        &extprocv3.ProcessingResponse_RequestHeaders{RequestHeaders: headersReply(changes)},
		DynamicMetadata: &structpb.Struct{Fields: map[string]*structpb.Value{balancerNamespace: structpb.NewStructValue(choice)}},
	})
}

func (g *gateway) sendBody(body io.Reader) error {
	for last := !g.request.hasBody; !last; {
		piece, err := io.ReadAll(io.LimitReader(body, maxChunkBytes))
		last = len(piece) < maxChunkBytes
		reply := &extprocv3.ProcessingResponse_RequestBody{RequestBody: streamed(piece, last && !g.request.hasTrailers)}
		if err = errors.Join(err, g.send(&extprocv3.ProcessingResponse{Response: reply})); err != nil {
			return err
		}
	}
	if !g.request.hasTrailers {
		return nil
	}
	reply := &extprocv3.ProcessingResponse_RequestTrailers{RequestTrailers: &extprocv3.TrailersResponse{}}
	return g.send(&extprocv3.ProcessingResponse{Response: reply})
}
