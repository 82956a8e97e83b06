package worker

import (
	"strings"
	"testing"
)

func TestSpecsAreReadWithTheirIDs(t *testing.T) {
	for text, want := range map[string]struct {
		spec Spec
		id   string
	}{
		"http://127.0.0.1:8000":  {Spec{URL: "http://127.0.0.1:8000"}, "127.0.0.1:8000"},
		" https://gpu-1/v1/ ":    {Spec{URL: "https://gpu-1"}, "gpu-1:443"},
		"http://h:1,peer=h:5710": {Spec{URL: "http://h:1", Peer: "h:5710"}, "h:1"},
		"http://h:1,peer=off":    {Spec{URL: "http://h:1", Peer: NoPeer}, "h:1"},
		"http://[::1]:8000/llm/": {Spec{URL: "http://[::1]:8000/llm"}, "[::1]:8000"},
		"http://h:1,name=a b.*, engine=sglang,events=tcp://*:5557,replay=ipc:///run/r,block-size=64": {
			Spec{URL: "http://h:1", Name: "a b.*", Engine: "sglang", Events: "tcp://*:5557", Replay: "ipc:///run/r", BlockSize: 64}, "a b.*",
		},
	} {
		if spec, err := ParseSpec(text); err != nil || spec != want.spec || spec.ID(spec.URL) != want.id {
			t.Errorf("%q gives %+v with id %q and error %v, want %+v", text, spec, spec.ID(spec.URL), err, want)
		}
	}
}

func TestABadSpecNamesItselfAndTheFix(t *testing.T) {
	for text, want := range map[string]string{
		"localhost:8000":               `"localhost:8000" is not valid; write it as http://HOST:PORT`,
		"http://user:secret@h:1":       "--worker-key-file",
		"http://h:1,nmae=a":            `key "nmae" is unknown; use name,`,
		"http://h:1,name":              `"name" is not key=value`,
		"http://h:1,name=a,name=b":     "name is given twice",
		"http://h:1,name=a\nb":         "printable text",
		"http://h:1,engine=ollama":     "engine=ollama is unknown; use one of vllm",
		"http://h:1,events=h:5557":     "events=h:5557 is not a ZMQ endpoint; write tcp://HOST:PORT",
		"http://h:1,replay=tcp://h:1x": "replay=tcp://h:1x is not a ZMQ endpoint",
		"http://h:1,role=context":      "use prefill, decode or both",
		"http://h:1,peer=5710":         "peer=5710 is not the address of a peer tier; write HOST:PORT, or off",
		"http://h:1,peer=h:0":          "peer=h:0 is not the address",
		"http://h:1,block-size=0":      "block-size=0 is not a number of tokens",
	} {
		if _, err := ParseSpec(text); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%q gives the error %v, want one with %q", text, err, want)
		}
	}
}
