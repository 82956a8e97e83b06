package e2e

import (
	"net/http"
	"strings"
	"testing"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/lora/loratest"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

func examineAll(r *rig.Router) (reply *pb.DiagnoseResponse, byID map[string]*pb.Diagnosis) {
	reply, byID = &pb.DiagnoseResponse{}, map[string]*pb.Diagnosis{}
	r.Call(http.MethodPost, "/v1/router/doctor", rig.Body{}, reply)
	for _, diagnosis := range reply.Workers {
		byID[diagnosis.Id] = diagnosis
	}
	return reply, byID
}

func TestTheDoctorPassesHealthyEnginesAndLeavesThemExact(t *testing.T) {
	t.Parallel()
	configs := []sim.Config{
		{Name: "vllm", Adapters: []string{"sql"}, BlockSize: 64, Ranks: 2},
		{Name: "sglang", Model: "s", Engine: sim.SGLang},
		{Name: "trtllm", Model: "t", Engine: sim.TRTLLM},
		{Name: "generic", Model: "g", Engine: sim.Generic},
	}
	var workers []*sim.Server
	for _, config := range configs {
		workers = append(workers, rig.Worker(t, config))
	}
	r := rig.Serve(t, workers, "--tokenizer", "builtin")
	for _, model := range []string{"s", "t"} {
		uri := loratest.Write(t, t.TempDir(), loratest.Files(model, "weights"))
		r.Call(http.MethodPost, "/v1/loras", rig.Body{"lora_name": "tuned-" + model, "source": rig.Body{"uri": uri}}, nil)
	}
	rig.Eventually(t, "the adapters are listed", func() bool { return len(r.State("sglang").Adapters)+len(r.State("trtllm").Adapters) == 2 })
	if state := r.State("sglang"); state.Mode != worker.Exact {
		t.Errorf("an adapter that has served nothing made its worker %s", state.Mode)
	}
	r.Served(openai.Chat, rig.Chat("tuned-s", rig.Prose(1, 100)))
	rig.Eventually(t, "SGLang's events have shown an adapter", func() bool { return !r.State("sglang").HidesAdapter })

	reply, byID := examineAll(r)
	if generic := byID["generic"]; !reply.Ok || generic.Verdict != "warn" || !strings.Contains(generic.Warnings[0], "ignores a request's cache salt") ||
		generic.Probes[0].Events != "skipped" || generic.Probes[0].Reuse != "ok" {
		t.Errorf("a server without events should pass with a warning: %v", generic)
	}
	for _, id := range []string{"vllm", "sglang", "trtllm"} {
		diagnosis := byID[id]
		if diagnosis.Verdict != "pass" || len(diagnosis.Probes) != 4 || r.State(id).Mode != worker.Exact {
			t.Errorf("%s is now %s: %v", id, r.State(id).Mode, diagnosis)
		}
		for _, p := range diagnosis.Probes {
			if p.Tokens != "ok" || p.Events != "ok" || p.Reuse != "ok" {
				t.Errorf("%s: %v", id, p)
			}
		}
	}
}

func TestTheDoctorSaysWhyAWorkerCannotBeExamined(t *testing.T) {
	t.Parallel()
	workers := []*sim.Server{
		rig.Worker(t, sim.Config{Name: "dead"}),
		rig.Worker(t, sim.Config{Name: "locked", APIKey: "secret"}),
		rig.Worker(t, sim.Config{Name: "failing", Faults: sim.Faults{Status: http.StatusInternalServerError}}),
	}
	workers[0].Kill()
	r := rig.Start(t, append(rig.Flags(workers...), "--ready-timeout", "100ms")...)
	reply, byID := examineAll(r)
	for id, want := range map[string][2]string{
		"dead": {"unreachable", "refused"}, "locked": {"unreachable", "--worker-key-file"}, "failing": {"probe_failed", "500"},
	} {
		if d := byID[id]; reply.Ok || d.Verdict != "fail" || d.Problems[0].Kind != want[0] || !strings.Contains(d.Problems[0].Cause, want[1]) {
			t.Errorf("want %q; got %v", want, d)
		}
	}
	if reply := r.Do(http.MethodPost, r.AdminURL+"/v1/router/doctor", rig.Body{"worker_ids": []string{"nobody"}}); reply.Status != http.StatusNotFound {
		t.Errorf("an unknown worker is answered %v", reply)
	}
}
