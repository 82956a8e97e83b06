package e2e

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// BenchmarkTracing relays a streamed chat with no socket on either side.
func BenchmarkTracing(b *testing.B) {
	for _, mode := range []struct{ name, sampler string }{{"off", ""}, {"unsampled", "always_off"}, {"sampled", "always_on"}} {
		b.Run(mode.name, func(b *testing.B) {
			if mode.sampler != "" {
				collectAt(b, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) }))
				b.Setenv("OTEL_TRACES_SAMPLER", mode.sampler)
			}
			events, body := strings.Repeat(chunk("word"), 16)+done, `{"model":"demo","stream":true,"messages":[{"role":"user","content":"Hello"}]}`
			server := frontendWith(rig.Serve(b, rig.Workers(b, 1, sim.Config{})), func(*http.Request) (*http.Response, error) {
				return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader(events))}, nil
			})
			b.ReportAllocs()
			for b.Loop() {
				request, got := httptest.NewRequest(http.MethodPost, string(openai.Chat), strings.NewReader(body)), httptest.NewRecorder()
				request.Header.Set("Traceparent", "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01")
				if server.ServeHTTP(got, request); !strings.HasSuffix(got.Body.String(), done) {
					b.Fatal(got.Body)
				}
			}
		})
	}
}
