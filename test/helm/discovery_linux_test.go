package helm

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
)

const podNetwork = "10.77.0."

// engine is a simulated pod that no sidecar runs beside.
type engine struct {
	*process
	name, ip string
}

func startEngine(t *testing.T, name string, host int) engine {
	e := engine{name: name, ip: fmt.Sprint(podNetwork, host)}
	e.process = start(t, binary, []string{"sim", "--listen", e.ip + ":8000"}, nil)
	e.waitUntilServes(t, http.DefaultClient, "http://"+e.ip+":8000/health", "")
	return e
}

func (e engine) endpoint(ready, terminating bool) object {
	return object{
		"addresses": []string{e.ip}, "targetRef": object{"kind": "Pod", "name": e.name},
		"conditions": object{"ready": ready, "serving": ready || terminating, "terminating": terminating},
	}
}

// writeSlice does the EndpointSlice controller's work. With no endpoint, it deletes the slice.
func (n *namespace) writeSlice(t *testing.T, service, name string, endpoints ...object) {
	t.Helper()
	body, err := json.Marshal(object{
		"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4", "endpoints": endpoints,
		"metadata": object{"name": name, "labels": object{"kubernetes.io/service-name": service}},
		"ports":    []object{{"name": "metrics", "port": 9090}, {"name": "http", "port": 8000}},
	})
	check(t, err)
	target := n.url + "/apis/discovery.k8s.io/v1/namespaces/" + n.name + "/endpointslices/" + name
	request, err := http.NewRequest(http.MethodPatch, target+"?fieldManager=test", bytes.NewReader(body))
	check(t, err)
	request.Header.Set("Content-Type", "application/apply-patch+yaml")
	if len(endpoints) == 0 {
		request, err = http.NewRequest(http.MethodDelete, target, nil)
		check(t, err)
	}
	request.Header.Set("Authorization", "Bearer "+n.token)
	response, err := n.client.Do(request)
	check(t, err)
	defer response.Body.Close()
	if reply, _ := io.ReadAll(response.Body); response.StatusCode >= 300 {
		t.Fatalf("writing the slice %s: %s", name, reply)
	}
}

// traffic keeps streams open on a router, and fails the test for any that does not end well.
type traffic struct {
	stop   func()
	mu     sync.Mutex
	served map[string]int // by worker, and in all under ""
}

func startTraffic(t *testing.T, url, key string) *traffic {
	ctx, cancel := context.WithCancel(context.Background())
	var clients sync.WaitGroup
	load := &traffic{served: map[string]int{}, stop: func() { cancel(); clients.Wait() }}
	t.Cleanup(load.stop)
	for range 6 {
		clients.Go(func() {
			for ctx.Err() == nil {
				worker, err := stream(url, key)
				if err != nil {
					t.Error(err)
					return
				}
				load.mu.Lock()
				load.served[worker]++
				load.served[""]++
				load.mu.Unlock()
			}
		})
	}
	return load
}

func stream(url, key string) (worker string, _ error) {
	body := fmt.Sprintf(`{"model":"demo","prompt":%q,"max_tokens":16,"stream":true}`, strings.Repeat(rand.Text(), 4))
	request, err := http.NewRequest(http.MethodPost, url, strings.NewReader(body))
	if err != nil {
		return "", err
	}
	request.Header.Set("Authorization", "Bearer "+key)
	response, err := (&http.Client{Timeout: patience}).Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	if err != nil || !bytes.HasSuffix(reply, []byte("data: [DONE]\n\n")) || bytes.Contains(reply, []byte(`"error"`)) {
		return "", errors.Join(fmt.Errorf("a request failed: %s %s", response.Status, reply), err)
	}
	return response.Header.Get("X-Kvrouter-Worker"), nil
}

func (l *traffic) counts() map[string]int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.served)
}

// await waits until a worker, or with "" the fleet, has served so many more.
func (l *traffic) await(t *testing.T, worker string, more int) {
	t.Helper()
	target := l.counts()[worker] + more
	eventually(t, fmt.Sprintf("%d requests on %q", more, worker), func() bool { return t.Failed() || l.counts()[worker] >= target })
}

func TestTheImageFollowsAServiceUnderLoad(t *testing.T) {
	t.Parallel()
	if !isolate(t) {
		return
	}
	n := &node{namespace: startCluster(t).newNamespace(t, "llm", "restricted", "127.0.0.1")}
	a, b, c, stranger := startEngine(t, "vllm-a", 11), startEngine(t, "vllm-b", 12), startEngine(t, "vllm-c", 13), startEngine(t, "x", 14)
	n.writeSlice(t, "engines", "one", a.endpoint(true, false))
	n.writeSlice(t, "others", "other", stranger.endpoint(true, false))
	n.helm(t, "install", "prod", chart, "--values", chart+"/profiles/discovery.yaml", "--set", "discovery.services=engines")

	p := n.replica(t, "prod-kvrouter")
	p.syncVolumes(t)
	token := p.mountToken(t, p.Spec.Containers[0], "prod-kvrouter")
	for _, path := range []string{n.path("pods"), n.path("secrets"), n.path("services"), "/apis/discovery.k8s.io/v1/endpointslices"} {
		status, _ := call(n.client, n.url+path, token, "")
		expectStatus(t, "the router's token at "+path, status, http.StatusForbidden)
	}
	router := unpackImage(t).run(t, p, p.Spec.Containers[0])
	const admin = "http://127.0.0.1:8081"
	router.waitUntilServes(t, n.client, admin+"/readyz", "")

	readToken := n.secret(t, "prod-kvrouter-credentials", "read-token")
	awaitPage := func(path, text string) {
		t.Helper()
		eventually(t, path+" to say "+text, func() bool { _, page := call(n.client, admin+path, readToken, ""); return strings.Contains(page, text) })
	}
	awaitWorkers := func(want ...string) {
		t.Helper()
		eventually(t, fmt.Sprint("the workers ", want), func() bool {
			_, body := call(n.client, admin+"/v1/router/workers", readToken, "")
			var reply struct{ Workers []workerView }
			check(t, json.Unmarshal([]byte(body), &reply))
			return slices.EqualFunc(reply.Workers, want, func(w workerView, want string) bool {
				if w.Draining && w.ActiveRequests == 0 {
					return want == w.ID+" drained"
				}
				return want == w.ID && w.Healthy && w.Mode == "exact"
			})
		})
	}
	awaitWorkers(a.name)
	load := startTraffic(t, "http://127.0.0.1:8080/v1/completions", n.secret(t, "prod-kvrouter-credentials", "api-key"))
	load.await(t, a.name, 10)

	t.Log("a rollout's new pod turns ready at the moment that the only old one terminates")
	n.writeSlice(t, "engines", "two", c.endpoint(false, false))
	n.writeSlice(t, "engines", "one", a.endpoint(false, true), b.endpoint(true, false))
	awaitWorkers(a.name+" drained", b.name)
	load.await(t, "", 12) // past those that had ended, and were not yet counted
	before := load.counts()[a.name]
	if load.await(t, b.name, 20); load.counts()[a.name] != before {
		t.Error("a terminating pod got requests")
	}
	a.terminate(t)
	n.writeSlice(t, "engines", "one", b.endpoint(true, false))
	awaitWorkers(b.name)

	t.Log("a pod of a second slice turns ready")
	n.writeSlice(t, "engines", "two", c.endpoint(true, false))
	awaitWorkers(b.name, c.name)
	load.await(t, c.name, 10)

	t.Log("every slice is deleted, and then one of the pods stops")
	n.writeSlice(t, "engines", "one", b.endpoint(true, false), c.endpoint(true, false))
	n.writeSlice(t, "engines", "two")
	n.writeSlice(t, "engines", "one")
	awaitPage("/readyz", "degraded: k8s://llm/engines: it lists no worker")
	load.await(t, b.name, 10)
	b.terminate(t)
	awaitWorkers(c.name)

	t.Log("the API server dies")
	check(t, n.server.command.Process.Kill())
	awaitPage("/metrics", `kvrouter_discovery_up{source="k8s://llm/engines"} 0`)
	load.await(t, c.name, 20)
	load.stop()
	router.terminate(t)
	t.Log("served: ", load.counts())
}
