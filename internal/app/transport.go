package app

import (
	"net"
	"net/http"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/http1"
	"github.com/kvrouter/kvrouter/internal/rawsocket"
)

// engineTransports are the ways to reach engines. None uses a proxy or follows a redirect.
type engineTransports struct {
	pooled, fresh http.RoundTripper
	client        *http.Client
	authorize     func(http.RoundTripper) http.RoundTripper // gives another transport the workers' key
	close         func()
}

func newEngineTransports(options *CommonOptions, log *zap.Logger) (*engineTransports, error) {
	key, err := access.LoadSecret(options.WorkerKeyFile, log)
	if err != nil {
		return nil, flagError("worker-key-file", err)
	}
	trust, err := access.ClientTLS(options.WorkerCA)
	if err != nil {
		return nil, flagError("worker-ca", err)
	}
	dialer := rawsocket.Dialer{Dialer: net.Dialer{Timeout: options.ConnectTimeout, KeepAlive: 15 * time.Second}}
	pooled := &http.Transport{
		DialContext:     dialer.DialContext,
		TLSClientConfig: trust, TLSHandshakeTimeout: options.ConnectTimeout,
		DisableCompression: true, MaxIdleConnsPerHost: 1024, MaxResponseHeaderBytes: 256 << 10,
		IdleConnTimeout: 4 * time.Second, // the engines' server closes an idle connection after 5
	}
	fresh := pooled.Clone()
	fresh.DisableKeepAlives = true
	relay := http1.New(pooled)
	t := &engineTransports{pooled: keyed{relay, key}, fresh: keyed{fresh, key}, close: relay.CloseIdleConnections}
	t.authorize = func(next http.RoundTripper) http.RoundTripper { return keyed{next, key} }
	t.client = &http.Client{Transport: keyed{pooled, key}, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	return t, nil
}

// keyed sends the workers' key in place of any other.
type keyed struct {
	next http.RoundTripper
	key  *access.Secret
}

func (k keyed) RoundTrip(request *http.Request) (*http.Response, error) {
	if key := k.key.Value(); key != "" {
		request = request.Clone(request.Context())
		request.Header.Set("Authorization", "Bearer "+key)
		request.Header.Del("X-Api-Key")
	}
	return k.next.RoundTrip(request)
}
