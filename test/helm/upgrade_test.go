package helm

import (
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/access"
)

// The latest release's source and binary, which "make test-helm" builds.
var (
	releasedChart  = filepath.Join(os.Getenv("KVROUTER_RELEASE"), "deploy/helm/kvrouter")
	releasedBinary = filepath.Join(os.Getenv("KVROUTER_RELEASE"), "bin/kvrouter")
)

// upgradeWays has the arguments of helm upgrade. With --reuse-values, the values that are new since the release are absent.
func upgradeWays(values []string) map[string][]string {
	return map[string][]string{"plain": values, "reuse": {"--reuse-values"}}
}

func latestReleaseUpgrades(t *testing.T, c *cluster) {
	key, oldTag := access.NewKey(), readValues(t, releasedChart+"/Chart.yaml")["appVersion"].(string)
	values := []string{"--values=" + releasedChart + "/profiles/simulated.yaml", valuesFile(t, fmt.Sprintf(`
drain: {pauseSeconds: 0}
config: {models: [{name: demo, aliases: [chat]}]}
tenants: {list: [{name: a, keys: [%q]}]}`, access.HashKey(key)))}
	ways := upgradeWays(values)
	ways["old-image"] = []string{"--reuse-values", "--set=image.tag=" + oldTag}
	for way, args := range ways {
		t.Run(way, func(t *testing.T) {
			t.Parallel()
			n := &node{namespace: c.newNamespace(t, "from-release-"+way, "restricted", "127.0.0.1")}
			n.images = map[string]string{"kvrouter:" + oldTag: releasedBinary}
			n.helm(t, append([]string{"install", "a", releasedChart}, values...)...)
			r, adapter := n.run(t, "a", "http"), t.TempDir()
			writeAdapter(t, adapter)
			status, _ := call(c.client, "http://"+r.router.addresses["admin"]+"/v1/loras", r.credential(t, "admin-token"),
				fmt.Sprintf(`{"lora_name":"sql","source":{"uri":"file://%s"}}`, adapter))
			expectStatus(t, "adding an adapter", status, http.StatusOK)

			roll := func(toRelease bool, command ...string) {
				n.keepingObjects(t, command...)
				r.replacePods(t)
				if got := r.router.processes["router"].command.Path; (got == releasedBinary) != toRelease {
					t.Errorf("after helm %s, the router's image has %s", command[0], got)
				}
				expectStatus(t, "the alias", r.complete(t, key, "chat"), http.StatusOK)
				expectStatus(t, "the adapter", r.complete(t, key, "sql"), http.StatusOK)
			}
			roll(way == "old-image", append([]string{"upgrade", "a", chart}, args...)...)
			roll(true, "rollback", "a")
		})
	}
}

// replacePods does what the Deployments' controllers would: it recreates the router, and rolls the worker.
func (r *release) replacePods(t *testing.T) {
	t.Helper()
	oldRouter, oldWorker := r.router, r.worker
	oldRouter.processes["router"].terminate(t)
	r.pods = []*pod{oldWorker}
	r.router = r.replica(t, r.prefix)
	r.router.addresses = oldRouter.addresses // as a Service's address stays
	check(t, os.Rename(filepath.Join(oldRouter.dir, "state"), filepath.Join(r.router.dir, "state")))
	r.router.start(t)

	r.worker = r.replica(t, r.prefix+"-workers-sim").start(t)
	r.waitForWorkers(t, r.router, oldWorker, r.worker)
	oldWorker.preStop(t, oldWorker.Spec.InitContainers[0]).succeed(t)
	oldWorker.processes["engine"].terminate(t)
	oldWorker.processes["agent"].terminate(t)
	r.waitForWorkers(t, r.router, r.worker)
}

func latestReleasesOptionsUpgrade(t *testing.T, c *cluster) {
	values := []string{"--values=" + releasedChart + "/profiles/vllm.yaml", "--values=testdata/released-options.yaml"}
	for way, args := range upgradeWays(values) {
		n := &node{namespace: c.newNamespace(t, "options-"+way, "baseline", "127.0.0.1")}
		n.helm(t, append([]string{"install", "a", releasedChart}, values...)...)
		n.keepingObjects(t, append([]string{"upgrade", "a", chart}, args...)...)
		for _, deployment := range []string{"a-kvrouter", "a-kvrouter-workers-qwen", "a-kvrouter-workers-large"} {
			n.replica(t, deployment)
		}
	}
}

// keepingObjects runs helm, which must neither add, delete nor recreate an object, nor change a Secret or a volume.
// The API server itself refuses a change to an immutable field.
func (n *namespace) keepingObjects(t *testing.T, args ...string) {
	t.Helper()
	before := n.lastingParts(t)
	n.helm(t, args...)
	after := n.lastingParts(t)
	if was, is := slices.Sorted(maps.Keys(before)), slices.Sorted(maps.Keys(after)); !slices.Equal(was, is) {
		t.Fatalf("helm %s turned the objects %v into %v", args[0], was, is)
	}
	for path, want := range before {
		if !reflect.DeepEqual(after[path], want) {
			t.Errorf("helm %s changed %s from %v to %v", args[0], path, want, after[path])
		}
	}
}

// lastingParts has, for each object of the release "a", its identity, its data, and the volumes of its pods.
func (n *namespace) lastingParts(t *testing.T) map[string][]any {
	t.Helper()
	parts := map[string][]any{}
	for _, manifest := range decode(t, n.helm(t, "get", "manifest", "a")) {
		group := strings.Replace("/apis/"+manifest["apiVersion"].(string), "/apis/v1", "/api/v1", 1)
		plural := strings.Replace(strings.ToLower(manifest["kind"].(string))+"s", "policys", "policies", 1)
		path := fmt.Sprintf("%s/namespaces/%s/%s/%s", group, n.name, plural, manifest["metadata"].(object)["name"])
		var stored object
		n.get(t, path, &stored)
		parts[path] = []any{stored["metadata"].(object)["uid"], stored["data"], find(stored, "volumes")}
	}
	return parts
}
