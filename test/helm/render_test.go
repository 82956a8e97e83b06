package helm

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

const (
	simulated = "--values=" + chart + "/profiles/simulated.yaml"
	vllm      = "--values=" + chart + "/profiles/vllm.yaml"
)

// everyOption turns on each optional object.
const everyOption = `
replicas: 2
nats: {url: "tls://nats.example:4222", credsSecret: {name: nats, key: user.creds}, caSecret: {name: nats, key: ca.crt}}
tls: {secretName: certificate}
tenants: {header: x-tenant, list: [{name: a}]}
hfTokenSecret: {name: hub, key: token}
adapters: {existingClaim: adapters, envFrom: [{secretRef: {name: s3}}]}
autoscaling: {enabled: true}
networkPolicy: {enabled: true, clients: []}
serviceMonitor: {enabled: true, labels: {release: prometheus}}
service: {type: LoadBalancer, port: 443}
imagePullSecrets: [{name: registry}]
podLabels: {team: ml}
extraArgs: [--queue-length, 100]
extraEnv: [{name: GOMEMLIMIT, value: 900MiB}]
extraVolumes: [{name: more, emptyDir: {}}]
extraVolumeMounts: [{name: more, mountPath: /more}]
workers:
  large:
    model: Qwen/Qwen3-32B
    gpus: 4
    modelCacheClaim: weights
    resources: {limits: {memory: 200Gi}}
    nodeSelector: {gpu: h100}
    strategy: {type: Recreate}
    autoscaling: {enabled: true}
`

func decode(t *testing.T, manifests string) (objects []object) {
	t.Helper()
	for decoder := yaml.NewDecoder(strings.NewReader(manifests)); ; {
		var each object
		if err := decoder.Decode(&each); errors.Is(err, io.EOF) {
			return objects
		} else if err != nil {
			t.Fatalf("%v in:\n%s", err, manifests)
		}
		if each != nil {
			objects = append(objects, each)
		}
	}
}

func render(t *testing.T, release, namespace string, args ...string) []object {
	t.Helper()
	output, err := helm(t, append([]string{"template", release, chart, "--namespace", namespace}, args...)...)
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return decode(t, output)
}

// find returns every value under a key, at any depth.
func find(value any, key string) (found []any) {
	switch value := value.(type) {
	case object:
		for name, child := range value {
			if name == key {
				found = append(found, child)
			}
			found = append(found, find(child, key)...)
		}
	case []any:
		for _, child := range value {
			found = append(found, find(child, key)...)
		}
	case []object:
		for _, child := range value {
			found = append(found, find(child, key)...)
		}
	}
	return found
}

func allArgs(objects []object) (args []string) {
	for _, list := range find(objects, "args") {
		for _, arg := range list.([]any) {
			args = append(args, arg.(string))
		}
	}
	return args
}

func TestChartPassesLint(t *testing.T) {
	for _, values := range []string{valuesFile(t, ""), simulated, vllm, valuesFile(t, everyOption)} {
		if output, err := helm(t, "lint", "--strict", chart, values); err != nil {
			t.Errorf("%s:\n%s", values, output)
		}
	}
}

func TestBadValuesAreRefusedWithTheirCause(t *testing.T) {
	for values, want := range map[string]string{
		"replicas: 2":                                     "needs nats.url",
		"autoscaling: {enabled: true}":                    "needs nats.url",
		"replicaCount: 2":                                 "replicaCount",
		"workers: {a: {}}":                                "workers.a.model",
		"workers: {a: {model: m, gpu: 2}}":                "gpu",
		"workers: {Big_One: {model: m}}":                  "Big_One",
		"hfTokenSecret: {name: hub}":                      "key",
		"nats: {tokenSecret: {name: s, key: k}}":          "nats.url, which is empty",
		"tenants: {list: [{name: a, keys: [plain]}]}":     "sha256",
		"tenants: {enabled: false, list: [{name: a}]}":    "client port open",
		"credentials: {tokens: [{role: root, keys: []}]}": "role",
	} {
		if output, err := helm(t, "template", "a", chart, valuesFile(t, values)); err == nil || !strings.Contains(output, want) {
			t.Errorf("%s: got %v, want a failure with %q:\n%.500s", values, err, want, output)
		}
	}
}

func TestTwoReleasesShareNoNameSelectorOrSubject(t *testing.T) {
	long := strings.Repeat("a", 52)
	owners := map[string]string{}
	for _, release := range []string{"a", "a-kvrouter", "kvrouter", "kvrouter-admin", "1.a", "1-a", long + "1", long + "2"} {
		embedded := render(t, release, "models", simulated, "--set=networkPolicy.enabled=true")
		objects := slices.Concat(embedded, render(t, release, "models", valuesFile(t, everyOption)))
		var claims []string
		for _, each := range objects {
			name := each["metadata"].(object)["name"].(string)
			if len(name) > 63 || name[0] < 'a' || strings.Contains(name, ".") {
				t.Errorf("%s cannot name a Service", name)
			}
			claims = append(claims, fmt.Sprint(each["kind"], " ", name))
		}
		for _, selector := range slices.Concat(find(objects, "selector"), find(objects, "matchLabels")) {
			claims = append(claims, fmt.Sprint("selector ", selector))
		}
		for _, arg := range allArgs(embedded) {
			if strings.HasPrefix(arg, "--cluster=") || strings.HasPrefix(arg, "--nats=") {
				claims = append(claims, arg)
			}
		}
		for _, claim := range claims {
			if owner, taken := owners[claim]; taken && owner != release {
				t.Errorf("releases %s and %s share %s", owner, release, claim)
			}
			owners[claim] = release
		}
	}
	if owners["--cluster=models_a"] != "a" || !slices.Contains(allArgs(render(t, "a", "other")), "--cluster=other_a") {
		t.Error("releases of one name in two namespaces would share subjects")
	}
}

func TestGracePeriodsOutlastTheDrains(t *testing.T) {
	objects := render(t, "a", "models", valuesFile(t, "drain: {pauseSeconds: 7, timeoutSeconds: 600}\nworkers: {w: {model: m, drainSeconds: 900}}"))
	if got := fmt.Sprint(find(objects, "terminationGracePeriodSeconds")); got != "[617 920]" {
		t.Errorf("the router's and the worker's are %s", got)
	}
	for _, want := range []string{"--drain-pause=7s", "--drain-timeout=600s", "--shutdown-timeout=900"} {
		if !slices.Contains(allArgs(objects), want) {
			t.Errorf("no container has %s", want)
		}
	}
}

func TestGroupGetsItsGPUsAndAMatchingParallelSize(t *testing.T) {
	for args, want := range map[string]bool{"[]": true, "[--data-parallel-size=4]": false, "[-tp, 2, -pp, 2]": false} {
		objects := render(t, "a", "models", valuesFile(t, "workers: {w: {model: m, gpus: 4, args: "+args+"}}"))
		if got := slices.Contains(allArgs(objects), "--tensor-parallel-size=4"); got != want {
			t.Errorf("with %s, the chart sets the parallel size: %v", args, got)
		}
		if got := fmt.Sprint(find(objects, "limits")); got != "[map[nvidia.com/gpu:4]]" {
			t.Errorf("the limits are %s", got)
		}
	}
}

func TestAGroupThatLoadsAdaptersHasOneAPIServer(t *testing.T) {
	for _, enabled := range []bool{true, false} {
		values := fmt.Sprintf("workers: {w: {model: m, gpus: 2, args: [-dp, 2], lora: {enabled: %v}}}", enabled)
		if got := slices.Contains(allArgs(render(t, "a", "models", valuesFile(t, values))), "--api-server-count=1"); got != enabled {
			t.Errorf("with lora.enabled %v, the chart limits the API servers: %v", enabled, got)
		}
	}
}

func TestNetworkPolicyWithNoPeersOpensNothing(t *testing.T) {
	values := valuesFile(t, "networkPolicy: {enabled: true, clients: [], admins: []}")
	var rules []any
	for _, ingress := range find(render(t, "a", "models", simulated, values), "ingress") {
		rules = append(rules, ingress.([]any)...)
	}
	if len(rules) != 3 {
		t.Errorf("want rules for the admin ports, NATS and the workers, got %v", rules)
	}
	for _, rule := range rules {
		if peers := find(rule, "podSelector"); len(peers) == 0 || len(find(peers, "app.kubernetes.io/instance")) != len(peers) {
			t.Errorf("%v admits pods from outside the release", rule)
		}
	}
}
