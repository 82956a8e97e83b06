package e2e

import (
	"crypto/tls"
	"errors"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nkeys"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/access/accesstest"
	"github.com/kvrouter/kvrouter/internal/app"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

func orPanic[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func tryNATS(url string, options ...nats.Option) error {
	conn, err := nats.Connect(url, append(options, nats.Timeout(rig.Patience))...)
	if err == nil {
		conn.Close()
	}
	return err
}

func TestEveryPortSpeaksOnlyTLSAndFollowsItsCertificate(t *testing.T) {
	t.Parallel()
	cert, key := accesstest.Certificate(t)
	certFile, privateKeyFile, caFile := keyFile(t, cert), keyFile(t, key), keyFile(t, cert)
	r := rig.Serve(t, nil, "--tls-cert", certFile, "--tls-key", privateKeyFile, "--worker-ca", caFile, "--nats-listen", rig.AnyPort)

	// The worker is reached over TLS too, through a proxy of its own.
	w := rig.Worker(t, sim.Config{Name: "a"})
	proxy := httptest.NewUnstartedServer(httputil.NewSingleHostReverseProxy(orPanic(url.Parse(w.URL()))))
	proxy.TLS = &tls.Config{Certificates: []tls.Certificate{orPanic(tls.X509KeyPair([]byte(cert), []byte(key)))}}
	proxy.StartTLS()
	t.Cleanup(proxy.Close)
	rig.Agent(t, "--worker", w.Spec(), "--advertise", proxy.URL, "--nats", "tls://"+r.NATSAddress, "--nats-ca", caFile)
	r.AwaitMode("a", worker.Exact)

	knock := func(trust *tls.Config) []error {
		client := r.Client
		client.HTTP = &http.Client{Transport: &http.Transport{TLSClientConfig: trust.Clone(), DisableKeepAlives: true}}
		ok := func(reply rig.Reply, err error) error {
			if err == nil && reply.Status != http.StatusOK {
				return errors.New(reply.String())
			}
			return err
		}
		conn := orPanic(grpc.NewClient("passthrough:///"+r.Ports.GRPC, grpc.WithTransportCredentials(credentials.NewTLS(trust))))
		defer conn.Close()
		_, grpcErr := pb.NewRouterClient(conn).ListWorkers(t.Context(), &pb.ListWorkersRequest{})
		return []error{
			ok(client.Try(t.Context(), http.MethodPost, "https://"+r.Ports.HTTP+string(openai.Chat), rig.Chat("demo", "hello"))),
			ok(client.Try(t.Context(), http.MethodGet, "https://"+r.Ports.Admin+"/v1/router/workers", nil)),
			grpcErr,
			tryNATS("tls://"+r.NATSAddress, nats.Secure(trust.Clone())),
		}
	}
	oldTrust := orPanic(access.ClientTLS(caFile))
	if err := errors.Join(knock(oldTrust)...); err != nil {
		t.Fatal(err)
	}

	for _, url := range []string{r.URL + "/health", r.AdminURL + "/healthz"} {
		if reply, err := r.Try(t.Context(), http.MethodGet, url, nil); err == nil && reply.Status == http.StatusOK {
			t.Errorf("%s answers in plain text", url)
		}
	}
	if _, err := pb.NewRouterClient(r.Dial()).ListWorkers(t.Context(), &pb.ListWorkersRequest{}); err == nil {
		t.Error("gRPC answers in plain text")
	}
	if tryNATS("nats://"+r.NATSAddress) == nil {
		t.Error("NATS answers in plain text")
	}

	cert, key = accesstest.Certificate(t)
	replaceKeyFile(t, certFile, cert)
	replaceKeyFile(t, privateKeyFile, key)
	newTrust := orPanic(access.ClientTLS(certFile))
	rig.Eventually(t, "every port has the new certificate", func() bool { return errors.Join(knock(newTrust)...) == nil })
	if results := knock(oldTrust); slices.Contains(results, nil) {
		t.Errorf("a port still has the old certificate: %v", results)
	}
}

func TestEmbeddedNATSAdmitsOnlyItsCurrentToken(t *testing.T) {
	t.Parallel()
	tokenFile := keyFile(t, "old\n")
	r := rig.Serve(t, nil, "--nats-listen", rig.AnyPort, "--nats-token-file", tokenFile)
	address := "nats://" + r.NATSAddress
	for _, token := range []string{"", "wrong"} {
		if err := tryNATS(address, nats.Token(token)); !errors.Is(err, nats.ErrAuthorization) {
			t.Errorf("the token %q got %v", token, err)
		}
	}

	// An agent that is refused keeps trying, and joins once the router has its token.
	rig.Agent(t, "--worker", rig.Worker(t, sim.Config{Name: "a"}).Spec(), "--nats", address, "--nats-token-file", keyFile(t, "new"))
	replaceKeyFile(t, tokenFile, "new\n")
	r.AwaitMode("a", worker.Exact)
	if err := tryNATS(address, nats.Token("old")); !errors.Is(err, nats.ErrAuthorization) {
		t.Errorf("the old token got %v", err)
	}
}

func TestRouterAndAgentJoinNATSWithACredentialsFile(t *testing.T) {
	t.Parallel()
	operator, system, account, user := orPanic(nkeys.CreateOperator()), orPanic(nkeys.CreateAccount()), orPanic(nkeys.CreateAccount()), orPanic(nkeys.CreateUser())
	accounts := &server.MemAccResolver{}
	for _, pair := range []nkeys.KeyPair{system, account} {
		claims := jwt.NewAccountClaims(orPanic(pair.PublicKey()))
		if pair == account {
			claims.Limits.JetStreamLimits = jwt.JetStreamLimits{MemoryStorage: jwt.NoLimit, DiskStorage: jwt.NoLimit}
		}
		orPanic(0, accounts.Store(claims.Subject, orPanic(claims.Encode(operator))))
	}
	operatorClaims := orPanic(jwt.DecodeOperatorClaims(orPanic(jwt.NewOperatorClaims(orPanic(operator.PublicKey())).Encode(operator))))
	broker := rig.StartNATS(t, server.Options{
		TrustedOperators: []*jwt.OperatorClaims{operatorClaims}, AccountResolver: accounts, SystemAccount: orPanic(system.PublicKey()),
	})
	if err := tryNATS(broker.URL); !errors.Is(err, nats.ErrAuthorization) {
		t.Fatalf("without credentials: %v", err)
	}
	userJWT := orPanic(jwt.NewUserClaims(orPanic(user.PublicKey())).Encode(account))
	flags := []string{"--nats", broker.URL, "--nats-creds", keyFile(t, string(orPanic(jwt.FormatUserConfig(userJWT, orPanic(user.Seed())))))}

	r := rig.Serve(t, nil, flags...)
	rig.Agent(t, append([]string{"--worker", rig.Worker(t, sim.Config{Name: "a"}).Spec()}, flags...)...)
	r.AwaitMode("a", worker.Exact)
	addAdapter(r, "sql", adapterFolder(t, "weights"))
	r.Served(openai.Chat, rig.Chat("sql", "hello"))
}

func TestPortOffLoopbackNeedsATokenOrConsent(t *testing.T) {
	t.Parallel()
	// The port is out of range, so a router that gets past the check still opens nothing.
	for _, address := range []string{":99999", "0.0.0.0:99999", "[::]:99999"} {
		for flag, remedies := range map[string][2][]string{
			"--admin":       {{"--insecure-admin"}, {"--admin-tokens", keyFile(t, tokenPerRole)}},
			"--grpc":        {{"--insecure-admin"}, {"--admin-tokens", keyFile(t, tokenPerRole)}},
			"--nats-listen": {{"--insecure-nats"}, {"--nats-token-file", keyFile(t, "token")}},
		} {
			for _, remedy := range [][]string{nil, remedies[0], remedies[1]} {
				var options app.ServeOptions
				orPanic(app.Parse(&options, slices.Concat([]string{"--http", "127.0.0.1:99999", flag, address}, remedy)))
				_, err := app.StartRouter(options, zap.NewNop())
				if err == nil || strings.Contains(err.Error(), remedies[0][0]) != (remedy == nil) {
					t.Errorf("%s %s with %v: %v", flag, address, remedy, err)
				}
			}
		}
	}
}
