package helm

import (
	"fmt"
	"strings"
	"testing"
)

func TestGroupsWithRolesGetAConnectorAndReachEachOther(t *testing.T) {
	for groups, want := range map[string]map[string]int{
		"{p: {model: m, role: prefill}, d: {model: m, role: decode}, other: {model: o}}": {
			",role=prefill": 1, ",role=decode": 1, "NixlConnector": 2, "VLLM_NIXL_SIDE_CHANNEL_HOST": 2, "key:kvrouter/role": 2,
		},
		"{p: {model: m, role: prefill, args: [--kv-transfer-config, own]}}": {"kv-transfer-config": 1, "NixlConnector": 0},
		"{p: {model: m, role: prefill, engine: sim}}":                       {"--role=prefill": 1, ",role=prefill": 1},
		"{w: {model: m}}": {"role=": 0, "kvrouter/role": 0, "NIXL": 0, "kv-transfer-config": 0},
	} {
		text := fmt.Sprint(render(t, "a", "models", valuesFile(t, "networkPolicy: {enabled: true}\nworkers: "+groups)))
		for part, count := range want {
			if got := strings.Count(text, part); got != count {
				t.Errorf("with %s, %s is there %d times", groups, part, got)
			}
		}
	}
}
