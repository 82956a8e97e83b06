package helm

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestOnlyRoutersThatFollowAServiceGetRights(t *testing.T) {
	describe := func(values string) (facts []string) {
		objects := render(t, "prod", "llm", valuesFile(t, values))
		for _, o := range objects {
			metadata := o["metadata"].(object)
			if strings.HasSuffix(o["kind"].(string), "Role") {
				facts = append(facts, fmt.Sprint(o["kind"], " in ", metadata["namespace"], " ", o["rules"]))
			}
			if slices.Contains(find(o, "automountServiceAccountToken"), any(true)) {
				facts = append(facts, fmt.Sprint("token in ", metadata["name"]))
			}
		}
		return append(facts, slices.DeleteFunc(allArgs(objects), func(arg string) bool { return !strings.HasPrefix(arg, "--discover") })...)
	}
	const rules = " [map[apiGroups:[discovery.k8s.io] resources:[endpointslices] verbs:[list watch]]]"
	for values, want := range map[string][]string{
		"workers: {sim: {engine: sim, model: demo}}": nil,
		"config: {discover: 'dns://vllm:8000'}":      {"--discover=dns://vllm:8000"},
		`
workers: {sim: {engine: sim, model: demo}}
config: {discover: [k8s://llm/a]}
discovery: {services: ["b:api,events=tcp://*:5557", gpu/c]}`: {
			"Role in llm" + rules, "Role in gpu" + rules, "token in prod-kvrouter",
			"--discover=k8s://llm/a", "--discover=k8s://llm/b:api,events=tcp://*:5557", "--discover=k8s://gpu/c",
		},
	} {
		if got := describe(values); !slices.Equal(got, want) {
			t.Errorf("%s\ngives %q,\n want %q", values, got, want)
		}
	}
}

func TestDiscoveredEnginesGetTheirOwnKey(t *testing.T) {
	values := valuesFile(t, "discovery: {services: vllm, keySecret: {name: engines, key: api-key}}")
	const want = "map[items:[map[key:api-key path:worker-key-file]] name:engines]"
	if secrets := fmt.Sprint(find(render(t, "prod", "llm", values), "secret")); !strings.Contains(secrets, want) {
		t.Errorf("the router mounts %s", secrets)
	}
	if output, err := helm(t, "template", chart, values, simulated); err == nil || !strings.Contains(output, "one key for all its engines") {
		t.Errorf("with workers of its own: %v %s", err, output)
	}
}
