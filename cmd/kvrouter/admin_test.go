package main

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"unicode/utf16"

	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestAnAdminAddressThatDoesNotWorkIsExplained(t *testing.T) {
	silent := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	defer silent.Close()
	secure := httptest.NewTLSServer(http.NotFoundHandler())
	defer secure.Close()
	expectPrinted(t, "did not answer within --timeout 10ms", "workers", "--admin", silent.URL, "--timeout", "10ms")
	expectPrinted(t, "is not trusted.*--ca", "workers", "--admin", secure.URL)
	expectPrinted(t, "uses TLS; write --admin "+secure.URL, "workers", "--admin", secure.Listener.Addr().String())
	r := rig.Serve(t, nil)
	for address, want := range map[string]string{
		"https://" + r.Ports.Admin: "does not use TLS; write --admin http://", r.Ports.GRPC: "may be the gRPC port",
		"grpc://" + r.Ports.GRPC: "is not valid; write it as HOST:PORT", "": "is not valid", "8081": "lacks a host",
	} {
		expectPrinted(t, "error: .*"+want, "workers", "--admin", address)
	}
}

// asPowerShellSaves returns text in UTF-16, with a byte order mark.
func asPowerShellSaves(text string) string {
	var wide []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	return string(wide)
}

func TestARequestFileReadsTheSameHoweverItWasSaved(t *testing.T) {
	r, path := rig.Serve(t, rig.Workers(t, 1, sim.Config{})), filepath.Join(t.TempDir(), "request.json")
	query := func(text, pattern string) {
		t.Helper()
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		expectPrinted(t, pattern, "query", "--admin", r.AdminURL, "--request", path)
	}
	const plain = `{"prompt": [1, 2, 3], "user": "Zoë"}`
	for _, text := range []string{plain, "\ufeff" + plain + "\r\n\r\n", asPowerShellSaves(plain)} {
		query(text, "0 of its 3 tokens.*no error$")
	}
	query("{\"prompt\": \"Zo\xeb\"}", "error: the prompt is not UTF-8")
}
