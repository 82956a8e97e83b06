package helm

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

const behindGateway = `
ingress: {enabled: true, className: nginx, host: llm.example, tlsSecretName: llm}
gateway:
  enabled: true
  parentRefs: [{name: edge}]
  peers: [{podSelector: {matchLabels: {app: edge}}}]
`

func ofKind(objects []object, kind string) []object {
	return slices.DeleteFunc(slices.Clone(objects), func(each object) bool { return each["kind"] != kind })
}

func TestTheRouteLeadsToThePoolAndThePoolToThePicker(t *testing.T) {
	objects := render(t, "a", "models", simulated, valuesFile(t, behindGateway))
	pool := ofKind(objects, "InferencePool")
	for what, c := range map[string]struct {
		got  any
		want string
	}{
		"the route":        {find(ofKind(objects, "HTTPRoute"), "backendRefs"), "kind:InferencePool name:a-kvrouter]"},
		"the pool's name":  {find(pool, "metadata"), " name:a-kvrouter "},
		"the pool's pods":  {find(pool, "matchLabels"), "component:worker app.kubernetes.io/instance:a "},
		"the pool's ports": {find(pool, "targetPorts"), "[map[number:8000]]"},
		"its picker":       {find(pool, "endpointPickerRef"), "failureMode:FailClose name:a-kvrouter-picker port:map[number:9002]"},
		"the Services":     {find(ofKind(objects, "Service"), "ports"), "port:9002 targetPort:ext-proc"},
		"the pods' ports":  {find(ofKind(objects, "Deployment"), "ports"), "containerPort:9002 name:ext-proc"},
		"the flags":        {allArgs(objects), "--ext-proc=:9002 --ext-proc-self-signed=true"},
		"the picker's use": {find(objects, "ingress"), "app:edge]]]] ports:[map[port:9002]]] map[ports:[map[port:8080]"},
		"the workers' use": {find(objects, "ingress"), "app:edge]]]] ports:[map[port:8000]]"},
		"the Ingress":      {find(ofKind(objects, "Ingress"), "backend"), "name:a-kvrouter port:map[name:http]"},
	} {
		if got := fmt.Sprint(c.got); !strings.Contains(got, c.want) {
			t.Errorf("%s: %s lacks %s", what, got, c.want)
		}
	}
}

func TestAGatewayThatWouldBeUnsafeOrEmptyIsRefused(t *testing.T) {
	for set, want := range map[string]string{
		"workers.w.model=m,gateway.failureMode=FailOpen": "FailClose with tenants",
		"workers.w.model=m,gateway.peers=null":           "gateway.peers",
		"gateway.hostnames={llm.example}":                "gateway.selector",
	} {
		if output, err := helm(t, "template", "a", chart, valuesFile(t, behindGateway), "--set="+set); err == nil || !strings.Contains(output, want) {
			t.Errorf("%s: got %v, want a failure with %q:\n%.500s", set, err, want, output)
		}
	}
	open := "--set=tenants.enabled=false,gateway.failureMode=FailOpen,gateway.selector.app=vllm"
	pool := fmt.Sprint(ofKind(render(t, "a", "models", valuesFile(t, behindGateway), open), "InferencePool"))
	if !strings.Contains(pool, "failureMode:FailOpen") || !strings.Contains(pool, "matchLabels:map[app:vllm]") {
		t.Errorf("with no tenants, the pool is %s", pool)
	}
}
