package access

import (
	"crypto/tls"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/kvrouter/kvrouter/internal/access/accesstest"
)

// These tests run on synctest's clock, where a sleep takes no time.

func TestRotatedKeyKeepsTheSaltAndTheRequestsInFlight(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := newFile(t, "tenants: [{name: a, keys: [<old>]}]")
		tenants := must(LoadTenants(path, "", nil))
		before := must(tenants.Authenticate(headers("x-api-key", "old")))
		leave := must(before.Enter())

		write(t, path, "tenants: [{name: a, keys: [<new>], max_concurrency: 1}]")
		if _, err := tenants.Authenticate(headers("x-api-key", "old")); err != nil {
			t.Errorf("the file was read twice within a second: %v", err)
		}
		time.Sleep(recheckInterval)
		if _, err := tenants.Authenticate(headers("x-api-key", "old")); status(err) != http.StatusUnauthorized {
			t.Errorf("the old key got %v", err)
		}
		after := must(tenants.Authenticate(headers("x-api-key", "new")))
		if after.Salt("s") != before.Salt("s") {
			t.Error("the salt changed with the key")
		}
		if _, err := after.Enter(); status(err) != http.StatusTooManyRequests {
			t.Errorf("the request from before the reload was not counted: %v", err)
		}
		leave()
		must(after.Enter())()
	})
}

func TestBrokenEditKeepsTheLastGoodContentsAndIsLoggedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		core, warnings := observer.New(zap.WarnLevel)
		path := newFile(t, "tokens: [{role: read, keys: [<k>]}]")
		tokens := must(LoadTokens(path, zap.New(core)))
		expect := func(edit string, wantStatus, wantWarnings int) {
			t.Helper()
			for range 3 {
				time.Sleep(recheckInterval)
				if got := status(tokens.Authorize("Bearer k", Read)); got != wantStatus || warnings.Len() != wantWarnings {
					t.Fatalf("after %s: status %d and %d warnings, want %d and %d", edit, got, warnings.Len(), wantStatus, wantWarnings)
				}
			}
		}
		write(t, path, "tokens: [")
		expect("a syntax error", 200, 1)
		write(t, path, "")
		expect("truncation", 200, 2)
		if err := os.Remove(path); err != nil {
			t.Fatal(err)
		}
		expect("removal", 200, 3)
		write(t, path, "tokens: []")
		expect("revoking every token", 401, 3)
	})
}

func TestAFileIsNotTakenWhileItIsBeingWritten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const first, second = "tenants:\n- {name: a, keys: [<a>]}\n", "- {name: b, keys: [<b>]}\n"
		path := newFile(t, first+second)
		tenants := must(LoadTenants(path, "", nil))
		time.Sleep(recheckInterval)
		write(t, path, first)
		must(0, os.Chtimes(path, time.Now(), time.Now())) // the disk does not follow this test's clock
		if _, err := tenants.Authenticate(headers("x-api-key", "b")); err != nil {
			t.Errorf("a tenant in the half that is still to come got %v", err)
		}
		time.Sleep(settleTime)
		if _, err := tenants.Authenticate(headers("x-api-key", "b")); status(err) != http.StatusUnauthorized {
			t.Errorf("once the file had settled without it, the tenant got %v", err)
		}
	})
}

func TestSecretFollowsTheLinkSwapOfAKubernetesVolume(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		volume := t.TempDir()
		publish := func(value string) {
			version := must(os.MkdirTemp(volume, ".."))
			write(t, filepath.Join(version, "key"), value)
			must(0, os.Symlink(filepath.Base(version), filepath.Join(volume, "..data_tmp")))
			must(0, os.Rename(filepath.Join(volume, "..data_tmp"), filepath.Join(volume, "..data")))
		}
		publish("one")
		must(0, os.Symlink("..data/key", filepath.Join(volume, "key")))
		secret := must(LoadSecret(filepath.Join(volume, "key"), nil))
		publish("two")
		time.Sleep(recheckInterval)
		if got := secret.Value(); got != "two" {
			t.Errorf("got %q", got)
		}
	})
}

func TestServerChangesItsCertificateOnlyOnceBothFilesAgree(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		oldCert, oldKey := accesstest.Certificate(t)
		newCert, newKey := accesstest.Certificate(t)
		certFile, keyFile := newFile(t, oldCert), newFile(t, oldKey)
		server := must(ServerTLS(certFile, keyFile, nil))
		presents := func(cert string) bool {
			client := must(ClientTLS(newFile(t, "\ufeff"+cert)))
			client.ServerName = "127.0.0.1"
			near, far := net.Pipe()
			defer near.Close()
			must(0, near.SetDeadline(time.Now().Add(time.Millisecond))) // a refusal leaves both ends of the pipe writing
			go func() { _ = tls.Server(far, server).Handshake() }()
			return tls.Client(near, client).Handshake() == nil
		}
		write(t, certFile, newCert)
		time.Sleep(recheckInterval)
		if !presents(oldCert) {
			t.Error("half a rotation broke the server")
		}
		write(t, keyFile, newKey)
		time.Sleep(recheckInterval)
		if !presents(newCert) || presents(oldCert) {
			t.Error("the server does not present the new certificate")
		}
		if _, err := ServerTLS(certFile, "", nil); err == nil {
			t.Error("a certificate without a key was accepted")
		}
		if _, err := ClientTLS(keyFile); err == nil {
			t.Error("a key was accepted as an authority")
		}
	})
}
