//go:build upgrade

package upgrade

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/test/rig"
)

const workerKey = "worker-key"

// credentials are keys that the release made, and the files that its manual has for them.
type credentials struct {
	tenantKey, adminToken string
	routerFlags           []string
}

func newCredentials(t *testing.T) credentials {
	keygen := func() (key, hash string) {
		_, err := fmt.Sscanf(release.run(t, "keygen"), "key: %s\nhash: %s", &key, &hash)
		check(t, err)
		return key, hash
	}
	tenantKey, tenantHash := keygen()
	adminToken, adminHash := keygen()
	tenants := writeFile(t, fmt.Sprintf(`version: 1
tenants:
  - name: search
    keys: [%q]
    models: [demo, chat, "acme/*"]
    max_concurrency: 64
    permissions: [pin, query, see-cache, set-priority]
`, tenantHash))
	tokens := writeFile(t, fmt.Sprintf("version: 1\ntokens:\n  - {name: operators, role: admin, keys: [%q]}\n", adminHash))
	return credentials{tenantKey, adminToken, []string{"--tenants", tenants, "--admin-tokens", tokens, "--worker-key-file", writeFile(t, workerKey)}}
}

// router is a running serve. Its client adds the right key to a request for any port, an engine's too.
type router struct {
	*rig.RouterProcess
	t          *testing.T
	binary     binary
	adminFlags []string
}

func startRouter(t *testing.T, b binary, c credentials, flags ...string) *router {
	t.Helper()
	r := &router{RouterProcess: rig.RunRouter(t, string(b), slices.Concat(c.routerFlags, flags)...), t: t, binary: b}
	r.adminFlags = []string{"--admin", r.AdminURL, "--token-file", writeFile(t, c.adminToken)}
	r.HTTP.Transport = keyring{r.HTTP.Transport.(*http.Transport), map[string]string{r.URL: c.tenantKey, r.AdminURL: c.adminToken}}
	rig.Eventually(t, "the router is ready", func() bool { return r.Do(http.MethodGet, r.AdminURL+"/readyz", nil).Status == http.StatusOK })
	return r
}

type keyring struct {
	*http.Transport
	keys map[string]string // by origin
}

func (k keyring) RoundTrip(request *http.Request) (*http.Response, error) {
	key, isRouter := k.keys["http://"+request.URL.Host]
	if !isRouter {
		key = workerKey
	}
	request = request.Clone(request.Context())
	request.Header.Set("Authorization", "Bearer "+key)
	return k.Transport.RoundTrip(request)
}

// command runs a command of the router's own binary against it.
func (r *router) command(line string, more ...string) string {
	r.t.Helper()
	return r.commandOf(r.binary, line, more...)
}

func (r *router) commandOf(b binary, line string, more ...string) string {
	r.t.Helper()
	return b.run(r.t, slices.Concat(strings.Fields(line), more, r.adminFlags)...)
}

func (r *router) workers() []*pb.Worker {
	r.t.Helper()
	var list pb.ListWorkersResponse
	r.Call(http.MethodGet, "/v1/router/workers", nil, &list)
	return list.Workers
}

func (r *router) awaitExact(count int) {
	r.t.Helper()
	rig.Eventually(r.t, fmt.Sprintf("a router of %v has %d workers that are healthy and exact", r.binary, count), func() bool {
		workers := r.workers()
		return len(workers) == count && !slices.ContainsFunc(workers, func(w *pb.Worker) bool { return !w.Healthy || w.Mode != "exact" })
	})
}
