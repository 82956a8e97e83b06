package e2e

import (
	"net/http"
	"strings"
	"testing"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestAReservationBooksBothLegs(t *testing.T) {
	t.Parallel()
	f := startSplitFleet(t, sim.Config{Engine: sim.SGLang}, "p d")
	client, request := pb.NewRouterClient(f.Dial()), &pb.ReserveRequest{TokenIds: blocksOf(1, 20)}
	reserve := func() *pb.ReserveResponse {
		reserved, err := client.Reserve(t.Context(), request)
		if err != nil {
			t.Fatal(err)
		}
		return reserved
	}
	reserved := reserve()
	if leg := reserved.Prefill; reserved.Worker.Id != "d" || leg.GetWorker().GetId() != "p" || leg.Transfer != "bootstrap" || leg.BootstrapPort == 0 {
		t.Fatalf("it reserved %v", reserved)
	}
	awaitLoads(t, f.Router, 1, 1)
	f.Call(http.MethodPost, "/v1/router/reservations/"+reserved.ReservationId+"/prefill-done", nil, nil)
	awaitLoads(t, f.Router, 1, 0)
	f.Call(http.MethodDelete, "/v1/router/reservations/"+reserved.ReservationId, nil, nil)
	f.Call(http.MethodDelete, "/v1/router/reservations/"+reserve().ReservationId, nil, nil)
	awaitLoads(t, f.Router, 0, 0)
}

func TestAQuerysWorkerIDsHoldForBothLegs(t *testing.T) {
	t.Parallel()
	f := startSplitFleet(t, sim.Config{Engine: sim.SGLang}, "p1 p2 d1 d2")
	// A scheduler that names one role pairs the workers itself.
	for ids, want := range map[string]string{"p1 d2": "p1>d2", "p2 d1": "p2>d1", "p2": ">p2", "d2": ">d2"} {
		answer := f.Query(byTokens(blocksOf(1, 20)).With("worker_ids", strings.Fields(ids)))
		if got := answer.Prefill.GetWorker().GetId() + ">" + answer.Worker.Id; got != want {
			t.Errorf("among %s, it chose %s", ids, got)
		}
	}
}

func TestDynamosPinsNameBothLegs(t *testing.T) {
	t.Parallel()
	f := startSplitFleet(t, sim.Config{Ranks: 2}, "p1 p2 d1 d2", "--split", "auto")
	pinned := func(prefill, decode string) rig.Body {
		return rig.Chat("demo", "hello").With("nvext", rig.Body{
			"prefill_worker_id": f.State(prefill).InstanceID, "decode_worker_id": f.State(decode).InstanceID, "prefill_dp_rank": 1, "dp_rank": 0,
		})
	}
	for _, legs := range [][2]string{{"p1", "d2"}, {"p2", "d1"}} {
		e := explanationOf(f.Router, f.Served(openai.Chat, pinned(legs[0], legs[1])))
		if e.PrefillWorkerId != legs[0] || e.WorkerId != legs[1] {
			t.Errorf("pinned to %v, it is explained as %v", legs, e)
		}
	}
	if e := explanationOf(f.Router, f.Served(openai.Chat, pinned("d1", "d1"))); e.PrefillWorkerId != "" || e.WorkerId != "d1" {
		t.Errorf("pinned to one worker, it is explained as %v", e)
	}
	requireRefusal(t, f.Post(openai.Chat, pinned("d2", "d1")), http.StatusBadRequest, "role=prefill")
	requireRefusal(t, f.Post(openai.Chat, pinned("p1", "d1").With("n", 2)), http.StatusBadRequest, "several choices")
	requireRefusal(t, f.Post(openai.Chat, rig.Chat("demo", "hello"), "X-Kvrouter-Prefill-Worker", "nobody"), http.StatusNotFound, "nobody")
	setFaults(t, f.workers["p1"], sim.Faults{Status: http.StatusInternalServerError})
	requireRefusal(t, f.Post(openai.Chat, pinned("p1", "d1")), http.StatusInternalServerError, "told to fail")
}

func TestBothLegsAreExplainedAndCounted(t *testing.T) {
	t.Parallel()
	f := startSplitFleet(t, sim.Config{}, "p d")
	body := completion(blocksOf(1, 20))
	f.Served(openai.Completions, body)
	rig.Eventually(t, "the prompt is cached", func() bool { return f.Query(byTokens(blocksOf(1, 20))).Prefill.CachedTokens == 320 })
	e := explanationOf(f.Router, f.Served(openai.Completions, body))
	if a := e.AttemptDetails[0]; e.Attempts != 1 || a.WorkerId != "d" || a.Prefill.GetWorkerId() != "p" || a.Prefill.EndedSeconds > a.SentSeconds ||
		e.PredictedTokens != 320 || e.Cause != "none" || e.PrefillCandidates[0].WorkerId != "p" || e.Candidates[0].WorkerId != "d" {
		t.Errorf("it is explained as %v", e)
	}
	setFaults(t, f.workers["p"], sim.Faults{Status: http.StatusInternalServerError})
	if tries := outcomes(f.Router, f.Served(openai.Completions, body).Header.Get("X-Request-Id")); tries != "[p failed false][d served false]" {
		t.Errorf("the attempts are %s", tries)
	}
	for series, want := range map[string]float64{
		`kvrouter_splits_total{leg="decode",model="demo",outcome="served"}`:                2,
		`kvrouter_splits_total{leg="prefill",model="demo",outcome="failed"}`:               1,
		`kvrouter_input_tokens_total{adapter="",estimated="false",model="demo",tenant=""}`: 3 * 321,
	} {
		rig.Eventually(t, series+" is right", func() bool { return gaugeValue(f.Router, series) == want })
	}
}

func TestTheDoctorTestsATransfer(t *testing.T) {
	flags := map[string]string{sim.VLLM: "VLLM_NIXL_SIDE_CHANNEL_HOST", sim.SGLang: "--disaggregation-bootstrap-port", sim.TRTLLM: "cache_transceiver_config"}
	forEachSplitEngine(t, func(t *testing.T, engine string) {
		f := startSplitFleet(t, sim.Config{Engine: engine}, "p1 p2 d")
		reply, _ := examineAll(f.Router)
		for _, d := range reply.Workers {
			if p := d.Probes[0]; d.Verdict == "fail" || p.Name != "transfer" || p.Reuse != "ok" {
				t.Errorf("a healthy worker has %v", d)
			}
		}
		setFaults(t, f.workers["p1"], sim.Faults{FailTransfers: true})
		reply, byID := examineAll(f.Router)
		if problems := byID["p1"].Problems; reply.Ok || len(problems) != 1 || problems[0].Kind != "cannot_split" || !strings.Contains(problems[0].Fix, flags[engine]) {
			t.Errorf("the broken worker has %v", byID["p1"])
		}
		if byID["d"].Verdict == "fail" || byID["p2"].Verdict == "fail" {
			t.Errorf("the others have %v and %v", byID["d"], byID["p2"])
		}
	})
}

func TestARoleWithoutAConnectorIsNamed(t *testing.T) {
	t.Parallel()
	f := startSplitFleet(t, sim.Config{Faults: sim.Faults{NoConnector: true}}, "p d")
	if reply := f.Served(openai.Chat, splitBody(openai.Chat, 1)); reply.Worker() != "d" || f.workers["p"].Stats().Received > 0 {
		t.Errorf("%s answered, and the prefill worker has %+v", reply.Worker(), f.workers["p"].Stats())
	}
	_, byID := examineAll(f.Router)
	if problems := byID["p"].Problems; len(problems) != 1 || !strings.Contains(problems[0].Fix, "--kv-transfer-config") {
		t.Errorf("the prefill worker has %v", byID["p"])
	}
}
