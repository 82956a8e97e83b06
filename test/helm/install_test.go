package helm

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/kvrouter/kvrouter/internal/access"
)

func TestInstalledChart(t *testing.T) {
	c := startCluster(t)
	c.addServiceMonitorKind(t)
	for name, test := range map[string]func(*testing.T, *cluster){
		"two releases in a namespace serve apart":     twoReleasesServeApart,
		"replicas and releases share an outside NATS": replicasShareOutsideNATS,
		"only a new release isolates its workers":     onlyNewReleaseIsolatesWorkers,
		"upgrade keeps keys and adds a tenant live":   upgradeKeepsKeysAndAddsTenant,
		"stopping worker is drained by its hook":      stoppingWorkerIsDrained,
		"every optional object is accepted":           everyOptionIsAccepted,
		"the documented sidecar joins":                documentedSidecarJoins,
		"the latest release upgrades and rolls back":  latestReleaseUpgrades,
		"its optional objects upgrade too":            latestReleasesOptionsUpgrade,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, c)
		})
	}
}

// release is an installed chart with one router and one simulated worker running.
type release struct {
	*node
	prefix, scheme string
	router, worker *pod
}

func (n *node) install(t *testing.T, name, scheme string, args ...string) *release {
	t.Helper()
	n.helm(t, append([]string{"install", name, chart, simulated}, args...)...)
	return n.run(t, name, scheme)
}

// run starts the pods of a release that is installed.
func (n *node) run(t *testing.T, name, scheme string) *release {
	t.Helper()
	r := &release{node: n, prefix: name + "-kvrouter", scheme: scheme}
	r.router = n.replica(t, r.prefix).start(t)
	r.worker = n.replica(t, r.prefix+"-workers-sim").start(t)
	r.waitForWorkers(t, r.router, r.worker)
	return r
}

func (r *release) credential(t *testing.T, key string) string {
	t.Helper()
	return r.secret(t, r.prefix+"-credentials", key)
}

type workerView struct {
	ID, Mode          string
	Healthy, Draining bool
	ActiveRequests    int `json:"active_requests"`
}

func (r *release) workers(t *testing.T, router *pod) []workerView {
	t.Helper()
	status, body := call(r.client, r.scheme+"://"+router.addresses["admin"]+"/v1/router/workers", r.credential(t, "read-token"), "")
	var reply struct{ Workers []workerView }
	if err := json.Unmarshal([]byte(body), &reply); err != nil || status != http.StatusOK {
		t.Fatalf("listing workers: %d %s", status, body)
	}
	return reply.Workers
}

// waitForWorkers waits until a router has just these workers, and exact events from each.
func (r *release) waitForWorkers(t *testing.T, router *pod, pods ...*pod) {
	t.Helper()
	var want []workerView
	for _, p := range pods {
		want = append(want, workerView{ID: p.Metadata.Name, Mode: "exact", Healthy: true})
	}
	slices.SortFunc(want, func(a, b workerView) int { return strings.Compare(a.ID, b.ID) })
	eventually(t, fmt.Sprintf("the workers to be %+v", want), func() bool { return slices.Equal(r.workers(t, router), want) })
}

func (r *release) complete(t *testing.T, key, model string) int {
	t.Helper()
	status, _ := call(r.client, r.scheme+"://"+r.resolve(t, r.prefix, "8080")+"/v1/completions", key,
		fmt.Sprintf(`{"model":%q,"prompt":"Hello","max_tokens":1}`, model))
	return status
}

func expectStatus(t *testing.T, what string, got, want int) {
	t.Helper()
	if got != want {
		t.Errorf("%s: status %d, want %d", what, got, want)
	}
}

func twoReleasesServeApart(t *testing.T, c *cluster) {
	n := &node{namespace: c.newNamespace(t, "models", "restricted", "127.0.0.1")}
	n.createSecret(t, "certificate", object{"tls.crt": c.cert, "tls.key": c.key, "ca.crt": c.cert})
	plain := n.install(t, "plain", "http")
	secure := n.install(t, "secure", "https", valuesFile(t, `
tls: {secretName: certificate}
requestLog: true
config: {policy: least-requests, models: [{name: demo, aliases: [chat]}]}`))

	for r, other := range map[*release]*release{plain: secure, secure: plain} {
		expectStatus(t, "own key", r.complete(t, r.credential(t, "api-key"), "demo"), 200)
		expectStatus(t, "the other release's key", r.complete(t, other.credential(t, "api-key"), "demo"), 401)
		expectStatus(t, "no key", r.complete(t, "", "demo"), 401)
		status, _ := call(c.client, r.scheme+"://"+r.router.addresses["admin"]+"/v1/router/workers", "", "")
		expectStatus(t, "admin port without a token", status, 401)
		status, _ = call(c.client, "http://"+r.worker.addresses["engine"]+"/v1/models", "", "")
		expectStatus(t, "worker without a key", status, 401)

		hook := r.admit(t, decode(t, r.helm(t, "get", "hooks", strings.TrimSuffix(r.prefix, "-kvrouter")))[0]).start(t)
		if output := hook.processes["workers"].succeed(t); !strings.Contains(output, r.worker.Metadata.Name) {
			t.Errorf("helm test does not show the worker:\n%s", output)
		}
	}
	expectStatus(t, "an alias from the config", secure.complete(t, secure.credential(t, "api-key"), "chat"), 200)
	eventually(t, "the request log", func() bool { return strings.Contains(secure.router.processes["router"].output(), `"tenant":"default"`) })
}

func replicasShareOutsideNATS(t *testing.T, c *cluster) {
	listener, err := net.Listen("tcp", "[::1]:0")
	if err != nil {
		t.Skip("this machine has no IPv6 loopback")
	}
	check(t, listener.Close())
	n := &node{namespace: c.newNamespace(t, "replicated", "restricted", "::1")}

	token := access.NewKey()
	nats, err := server.NewServer(&server.Options{Host: n.loopback, Port: -1, JetStream: true, StoreDir: t.TempDir(), Authorization: token, NoSigs: true})
	check(t, err)
	nats.Start()
	t.Cleanup(func() { nats.Shutdown(); nats.WaitForShutdown() })
	if !nats.ReadyForConnections(patience) {
		t.Fatal("NATS did not start")
	}
	n.createSecret(t, "nats", object{"token": token})
	n.create(t, n.path("services"), object{"metadata": object{"name": "nats"}, "spec": object{
		"selector": object{"app": "nats"}, "ports": []object{{"port": 4222, "targetPort": "client"}},
	}}, nil)
	standIn := &pod{addresses: map[string]string{"client": net.JoinHostPort(n.loopback, strconv.Itoa(nats.Addr().(*net.TCPAddr).Port))}}
	standIn.Metadata.Labels = map[string]string{"app": "nats"}
	n.pods = append(n.pods, standIn)

	values := valuesFile(t, `
replicas: 2
ipFamily: IPv6
drain: {pauseSeconds: 0}
nats: {url: "nats://nats.replicated.svc:4222", tokenSecret: {name: nats, key: token}}`)
	one, two := n.install(t, "one", "http", values), n.install(t, "two", "http", values)
	second := n.replica(t, one.prefix).start(t)
	one.waitForWorkers(t, second, one.worker)
	one.waitForWorkers(t, one.router, one.worker)

	// An adapter that one release registers reaches its other replica, its worker's volume, and nobody else.
	adapter := t.TempDir()
	writeAdapter(t, adapter)
	admin := func(router *pod) string { return "http://" + router.addresses["admin"] + "/v1/loras" }
	status, body := call(c.client, admin(one.router), one.credential(t, "admin-token"), fmt.Sprintf(`{"lora_name":"sql","source":{"uri":"file://%s"}}`, adapter))
	if status != http.StatusOK {
		t.Fatalf("adding an adapter: %d %s", status, body)
	}
	eventually(t, "the other replica to list the adapter", func() bool {
		_, body := call(c.client, admin(second), one.credential(t, "read-token"), "")
		return strings.Contains(body, `"sql"`)
	})
	if copies, _ := filepath.Glob(filepath.Join(one.worker.dir, "adapters", "*", "adapter_config.json")); len(copies) != 1 {
		t.Errorf("the volume that the agent shares with the engine holds %v", copies)
	}
	expectStatus(t, "the adapter", one.complete(t, one.credential(t, "api-key"), "sql"), 200)
	expectStatus(t, "the other release's adapter", two.complete(t, two.credential(t, "api-key"), "sql"), 404)
	second.processes["router"].terminate(t)
}

func writeAdapter(t *testing.T, dir string) {
	writeFile(t, filepath.Join(dir, "adapter_config.json"), `{"peft_type":"LORA","r":8,"base_model_name_or_path":"demo"}`)
	header := `{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}`
	writeFile(t, filepath.Join(dir, "adapter_model.safetensors"), string([]byte{byte(len(header)), 0, 0, 0, 0, 0, 0, 0})+header+"1234")
}

func upgradeKeepsKeysAndAddsTenant(t *testing.T, c *cluster) {
	n := &node{namespace: c.newNamespace(t, "upgraded", "restricted", "127.0.0.1")}
	tenants := func(key string) string {
		return valuesFile(t, fmt.Sprintf("tenants: {list: [{name: a, keys: [%q], models: [demo], max_concurrency: 1000000}]}", access.HashKey(key)))
	}
	oldKey, newKey := access.NewKey(), access.NewKey()
	r := n.install(t, "a", "http", tenants(oldKey))
	expectStatus(t, "the tenant's key", r.complete(t, oldKey, "demo"), 200)
	expectStatus(t, "the generated key, once there are tenants", r.complete(t, r.credential(t, "api-key"), "demo"), 401)

	before := r.credential(t, "tokens.yaml") + r.credential(t, "nats-token") + r.credential(t, "worker-key")
	n.helm(t, "upgrade", "a", chart, simulated, tenants(newKey))
	if r.credential(t, "tokens.yaml")+r.credential(t, "nats-token")+r.credential(t, "worker-key") != before {
		t.Error("the upgrade changed the generated keys")
	}
	var deployment struct{ Metadata struct{ Generation int } }
	if n.get(t, "/apis/apps/v1/namespaces/upgraded/deployments/"+r.prefix, &deployment); deployment.Metadata.Generation != 1 {
		t.Error("a new key restarts the router")
	}
	r.router.syncVolumes(t)
	eventually(t, "the new key", func() bool { return r.complete(t, newKey, "demo") == http.StatusOK })
	expectStatus(t, "the old key", r.complete(t, oldKey, "demo"), 401)

	n.helm(t, "uninstall", "a")
	var claim struct {
		Metadata struct{ DeletionTimestamp string }
	}
	if n.get(t, n.path("persistentvolumeclaims/"+r.prefix), &claim); claim.Metadata.DeletionTimestamp != "" {
		t.Error("uninstalling deletes the adapter registry")
	}
}

func stoppingWorkerIsDrained(t *testing.T, c *cluster) {
	n := &node{namespace: c.newNamespace(t, "draining", "restricted", "127.0.0.1")}
	n.createSecret(t, "certificate", object{"tls.crt": c.cert, "tls.key": c.key, "ca.crt": c.cert})
	r := n.install(t, "a", "https", "--set=tls.secretName=certificate")

	request, err := http.NewRequest(http.MethodPost, "https://"+r.router.addresses["http"]+"/v1/completions",
		strings.NewReader(`{"model":"demo","prompt":"Hello","max_tokens":50000,"stream":true}`))
	check(t, err)
	request.Header.Set("Authorization", "Bearer "+r.credential(t, "api-key"))
	stream, err := c.client.Do(request)
	check(t, err)
	defer stream.Body.Close()

	hook := r.worker.preStop(t, r.worker.Spec.InitContainers[0])
	eventually(t, "the drain", func() bool { return r.workers(t, r.router)[0].Draining })
	eventually(t, "the order to move streams", func() bool {
		orders, _ := os.ReadFile(filepath.Join(r.router.dir, "state", "drains.json"))
		return strings.Contains(string(orders), `"move": true`)
	})
	staying := n.replica(t, r.prefix+"-workers-sim").start(t)
	select {
	case <-hook.ended:
		t.Fatal("the hook did not wait for the open request")
	default:
	}
	check(t, stream.Body.Close())
	hook.succeed(t)
	r.worker.processes["engine"].terminate(t)
	r.worker.processes["agent"].terminate(t)
	r.waitForWorkers(t, r.router, staying)
}

func (c *cluster) addServiceMonitorKind(t *testing.T) {
	c.create(t, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", decode(t, `
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]`)[0], nil)
	eventually(t, "the ServiceMonitor kind", func() bool {
		status, _ := call(c.client, c.url+"/apis/monitoring.coreos.com/v1", c.token, "")
		return status == http.StatusOK
	})
}

func everyOptionIsAccepted(t *testing.T, c *cluster) {
	n := &node{namespace: c.newNamespace(t, "gpus", "baseline", "127.0.0.1")}
	n.helm(t, "install", "full", chart, vllm, valuesFile(t, everyOption))
	n.replica(t, "full-kvrouter")
	n.replica(t, "full-kvrouter-workers-qwen")
	n.replica(t, "full-kvrouter-workers-large")

	// With no workers at all, the router still turns ready, or "helm install --wait" would hang.
	n.helm(t, "install", "bare", chart)
	n.replica(t, "bare-kvrouter").start(t)
}

// documentedSidecarJoins takes the lines that the manual adds to an existing Deployment, with a simulated engine.
func documentedSidecarJoins(t *testing.T, c *cluster) {
	n := &node{namespace: c.newNamespace(t, "llm", "baseline", "127.0.0.1")}
	r := n.install(t, "prod", "http")

	manual, err := os.ReadFile("../../docs/kubernetes.md")
	check(t, err)
	_, section, _ := strings.Cut(string(manual), "## Adding the agent")
	_, snippet, _ := strings.Cut(section, "```yaml\n")
	snippet, _, _ = strings.Cut(snippet, "```")
	spec := decode(t, snippet)[0]
	spec["serviceAccountName"] = r.prefix
	spec["containers"] = decode(t, `{name: engine, image: kvrouter, args: [sim, "--listen=:8000"], ports: [{name: engine, containerPort: 8000}]}`)
	own := n.admit(t, object{"metadata": object{"name": "my-vllm"}, "spec": spec}).start(t)
	r.waitForWorkers(t, r.router, r.worker, own)
}
