package gateway

import (
	"crypto/tls"
	"io"
	"strconv"
	"strings"
	"testing"
	"time"

	ext "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/kvrouter/kvrouter/internal/access/accesstest"
	"github.com/kvrouter/kvrouter/test/rig"
)

const pickerService = "envoy.service.ext_proc.v3.ExternalProcessor"

func isServing(t *testing.T, conn *grpc.ClientConn, name string) bool {
	t.Helper()
	reply, err := healthpb.NewHealthClient(conn).Check(t.Context(), &healthpb.HealthCheckRequest{Service: name})
	if err != nil {
		t.Fatalf("the health of %q: %v", name, err)
	}
	return reply.Status == healthpb.HealthCheckResponse_SERVING
}

func TestThePickerIsAliveBeforeItIsReadyAndOffersTLS(t *testing.T) {
	t.Parallel()
	r := rig.Start(t, "--ext-proc", rig.AnyPort, "--ext-proc-self-signed", "--worker", "http://127.0.0.1:"+strconv.Itoa(rig.ReservePort(t, "127.0.0.1")))
	conn := dial(t, r, credentials.NewTLS(&tls.Config{InsecureSkipVerify: true})) // as gateways do
	if !isServing(t, conn, "liveness") || isServing(t, conn, "readiness") || isServing(t, conn, pickerService) {
		t.Error("a router that waits for its worker should be alive, and not ready")
	}
}

func TestWithAClientCAOnlyTheGatewayReachesThePicker(t *testing.T) {
	t.Parallel()
	newPair := func() (string, []tls.Certificate) {
		certificate, key := accesstest.Certificate(t)
		pair, err := tls.X509KeyPair([]byte(certificate), []byte(key))
		if err != nil {
			t.Fatal(err)
		}
		return certificate, []tls.Certificate{pair}
	}
	authority, gateways := newPair()
	_, others := newPair()
	r, _ := serve(t, 1, "--ext-proc-self-signed", "--ext-proc-client-ca", writeFile(t, authority))
	for holder, certificates := range map[string][]tls.Certificate{"the gateway": gateways, "another": others, "nobody": nil} {
		conn := dial(t, r, credentials.NewTLS(&tls.Config{InsecureSkipVerify: true, Certificates: certificates}))
		if _, err := healthpb.NewHealthClient(conn).Check(t.Context(), &healthpb.HealthCheckRequest{}); (err == nil) != (holder == "the gateway") {
			t.Errorf("with the certificate of %s, a call ends with %v", holder, err)
		}
	}
}

func TestADrainTurnsUnreadyAndLetsAStreamFinish(t *testing.T) {
	t.Parallel()
	r, workers := serve(t, 1)
	conn := dial(t, r, insecure.NewCredentials())
	rig.Eventually(t, "it is ready", func() bool { return isServing(t, conn, "readiness") && isServing(t, conn, pickerService) })
	watch, err := healthpb.NewHealthClient(conn).Watch(t.Context(), &healthpb.HealthCheckRequest{Service: pickerService})
	if err != nil {
		t.Fatal(err)
	}
	_, _ = watch.Recv() // its state so far

	release := workers[0].Hold(2)
	defer release()
	_, rest := openStream(t.Context(), t, envoy{}.before(t, r), completion(1))
	drained := make(chan struct{})
	go func() {
		r.Drain(2 * time.Second)
		close(drained)
	}()
	if state, err := watch.Recv(); state.GetStatus() != healthpb.HealthCheckResponse_NOT_SERVING {
		t.Errorf("while it drains it is %v, %v", state, err)
	}
	if _, err := watch.Recv(); err == nil { // it ends with the pause
		t.Error("a watch outlasts the pause")
	}
	release()
	if events, err := io.ReadAll(rest); err != nil || !strings.HasSuffix(string(events), "[DONE]\n\n") {
		t.Errorf("the stream ends with %q, %v", events, err)
	}
	<-drained
}

func TestAStreamThatBreaksTheProtocolEndsWithTheCause(t *testing.T) {
	t.Parallel()
	r, _ := serve(t, 1, "--slow-client-timeout", "1s")
	picker := ext.NewExternalProcessorClient(dial(t, r, insecure.NewCredentials()))
	run := func(messages ...*ext.ProcessingRequest) (*ext.ProcessingResponse, error) {
		stream, err := picker.Process(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		for _, message := range messages {
			_ = stream.Send(message) // a failure shows in Recv
		}
		return stream.Recv()
	}
	post := headersOf(nil, false, ":method", "POST", ":path", "/v1/completions")
	headers := &ext.ProcessingRequest{Request: &ext.ProcessingRequest_RequestHeaders{RequestHeaders: post}}
	body := &ext.ProcessingRequest{Request: &ext.ProcessingRequest_RequestBody{RequestBody: &ext.HttpBody{Body: []byte("{")}}}
	answered := &ext.ProcessingRequest{Request: &ext.ProcessingRequest_ResponseHeaders{ResponseHeaders: headersOf(nil, true, ":status", "504")}}

	if _, err := run(); status.Code(err) != codes.DeadlineExceeded {
		t.Errorf("a silent stream ends with %v", err)
	}
	if _, err := run(body); status.Code(err) != codes.InvalidArgument {
		t.Errorf("a body with no headers ends with %v", err)
	}
	if _, err := run(headers, headers); status.Code(err) != codes.InvalidArgument {
		t.Errorf("headers sent twice end with %v", err)
	}
	for _, messages := range [][]*ext.ProcessingRequest{{answered}, {headers, answered}} {
		if reply, err := run(messages...); reply.GetResponseHeaders() == nil {
			t.Errorf("the gateway's own answer gets %v, %v", reply, err)
		}
	}
	if reply, err := run(headers, body); !strings.Contains(string(reply.GetImmediateResponse().GetBody()), "body_timeout") {
		t.Errorf("a body that stalls gets %v, %v", reply, err)
	}
}
