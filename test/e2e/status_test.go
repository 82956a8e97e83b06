package e2e

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/explain"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// pageState is the part of the status page's state that these tests read.
type pageState struct {
	Headline struct{ Text, Tone string }
	Timeline explain.Timeline
	Requests []struct{ Cut bool }
}

func stateOfPage(t *testing.T, r *rig.Router, choices string) (state pageState) {
	t.Helper()
	if err := json.Unmarshal(r.Do(http.MethodGet, r.AdminURL+"/status/state.json?"+choices, nil).Body, &state); err != nil {
		t.Fatal(err)
	}
	return state
}

func listedWorkers(r *rig.Router) map[string]*pb.Worker {
	var list pb.ListWorkersResponse
	r.Call(http.MethodGet, "/v1/router/workers", nil, &list)
	byID := map[string]*pb.Worker{}
	for _, w := range list.Workers {
		byID[w.Id] = w
	}
	return byID
}

func TestWorkersThatAreDownAtTheStartAreListedWithTheirCause(t *testing.T) {
	t.Parallel()
	bus := rig.StartNATS(t, server.Options{})
	lateAddress := fmt.Sprint("127.0.0.1:", rig.ReservePort(t, "127.0.0.1"))
	mute, err := net.Listen("tcp", rig.AnyPort) // it never accepts
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = mute.Close() })
	r := rig.Start(t, "--nats", bus.URL, "--ready-timeout", "1ms", "--worker", "http://"+lateAddress+",name=late", "--worker", "http://"+mute.Addr().String()+",name=mute")
	sidecar := rig.Agent(t, "--nats", bus.URL, "--model", "demo", "--worker", rig.Worker(t, sim.Config{Name: "locked", APIKey: "secret"}).Spec())

	rig.Eventually(t, "all three are listed", func() bool { return len(listedWorkers(r)) == 3 })
	listed, metrics := listedWorkers(r), r.Metrics()
	for id, cause := range map[string]string{"late": "connection refused", "mute": mute.Addr().String(), "locked": "--worker-key-file"} {
		w := listed[id]
		if w.Healthy || !w.Absent || w.Mode != "predicted" || len(w.Problems) != 1 || !strings.Contains(w.Problems[0].Cause, cause) {
			t.Errorf("%s is listed as %v", id, w)
		}
		for _, series := range []string{`healthy{model=%q,worker=%q} 0`, `problem{kind="unreachable",model=%q,worker=%q} 1`} {
			if series = fmt.Sprintf(series, w.Model, id); !strings.Contains(metrics, "kvrouter_worker_"+series) {
				t.Errorf("the metrics lack %s", series)
			}
		}
	}
	if headline := stateOfPage(t, r, "").Headline; headline.Tone != "bad" || !strings.Contains(headline.Text, "no worker is healthy") {
		t.Errorf("the headline is %v", headline)
	}
	if reply := r.Post(openai.Chat, rig.Chat("demo", "Hello")); reply.Status != http.StatusServiceUnavailable || listed["locked"].Model != "demo" {
		t.Errorf("with %v, a request got %v", listed["locked"], reply)
	}

	sidecar.Close()
	r.Agents.Remove("mute")
	rig.Worker(t, sim.Config{Listen: lateAddress})
	rig.Eventually(t, "one has joined and the others have gone", func() bool {
		listed := listedWorkers(r)
		return len(listed) == 1 && listed["late"].GetHealthy() && !strings.Contains(r.Metrics(), `worker="locked"`)
	})
}

func TestACutStreamIsNoSuccess(t *testing.T) {
	t.Parallel()
	for name, faults := range map[string]sim.Faults{"cut": {CutAfterTokens: 3}, "error event": {ErrorEvent: true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			log := filepath.Join(t.TempDir(), "requests.jsonl")
			r := rig.Serve(t, rig.Workers(t, 1, sim.Config{Faults: faults}), "--request-log", log, "--no-resume-streams")
			if e := explanationOf(r, r.Served(openai.Chat, rig.Chat("demo", "Hello").With("stream", true).With("max_tokens", 9))); !e.Cut {
				t.Errorf("it is explained as %v", e)
			}
			if state := stateOfPage(t, r, "requests=failed"); state.Timeline.Total.Errors != 1 || len(state.Requests) != 1 || !state.Requests[0].Cut {
				t.Errorf("the page has %+v and %+v", state.Timeline.Total, state.Requests)
			}
			if metrics := r.Metrics(); strings.Contains(metrics, `status="200"`) || !strings.Contains(metrics, `model="demo",status="50`) {
				t.Errorf("the metrics count a success:\n%s", metrics)
			}
			var line struct {
				Status int
				Cut    bool
			}
			rig.Eventually(t, "it is logged", func() bool { data, _ := os.ReadFile(log); return json.Unmarshal(data, &line) == nil })
			if line.Status < http.StatusInternalServerError || !line.Cut {
				t.Errorf("the log has %+v", line)
			}
		})
	}
}

func TestExplanationsCountTheEnginesTokensWhereTheRouterGoesByBytes(t *testing.T) {
	t.Parallel()
	for name, faults := range map[string]sim.Faults{"reported": {}, "not reported": {NoCachedTokens: true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := rig.Serve(t, rig.Workers(t, 1, sim.Config{Engine: sim.Generic, Faults: faults}))
			ask := func(cause string, missedShare float64, contents ...string) {
				t.Helper()
				e := explanationOf(r, r.Served(openai.Chat, rig.Chat("demo", contents...)))
				if share := float64(e.MissedTokens) / float64(e.PromptTokens); e.TokenSource != "bytes" || e.Cause != cause || share < missedShare-0.07 || share > missedShare+0.07 {
					t.Errorf("want %s for %.0f%%: %v", cause, 100*missedShare, e)
				}
				for _, m := range e.Misses {
					if m.Cause == "last_block" && m.Tokens > 64 {
						t.Errorf("%d of %d tokens are blamed on the last block", m.Tokens, e.PromptTokens)
					}
				}
			}
			ask("never_seen", 1, rig.Prose(1, 600))
			ask("none", 0, rig.Prose(1, 600))
			ask("never_seen", 0.5, rig.Prose(1, 600), "Yes.", rig.Prose(2, 600))
			ask("diverged", 0.5, rig.Prose(1, 300)+rig.Prose(3, 300))
		})
	}
}

func TestProfilesNeedTheAdminRoleAndKeepTheCommandLine(t *testing.T) {
	t.Parallel()
	r := rig.Start(t, "--admin-tokens", keyFile(t, tokenPerRole))
	get := func(path, token string) rig.Reply {
		return r.Do(http.MethodGet, r.AdminURL+"/debug/pprof/"+path, nil, bearer(token)...)
	}
	for _, path := range []string{"", "heap", "profile?seconds=301", "trace?seconds=301"} {
		tryEveryToken(t, "pprof "+path, access.Admin, func(token string) int { return get(path, token).Status })
	}
	if reply := get("goroutine?debug=1", "admin"); !strings.Contains(string(reply.Body), "goroutine profile") {
		t.Errorf("the goroutines: %v", reply)
	}
	if long, line := get("profile?seconds=301", "admin"), get("cmdline", "admin"); long.Status != http.StatusBadRequest || line.Status != http.StatusNotFound {
		t.Errorf("a long profile got %v, and the command line %v", long, line)
	}
}

func TestRequestsThatFindNoWorkerCountAgainstTheirModel(t *testing.T) {
	t.Parallel()
	r := rig.Serve(t, []*sim.Server{rig.Worker(t, sim.Config{Name: "a", Model: "one"}), rig.Worker(t, sim.Config{Name: "b", Model: "two"})})
	r.Agents.Remove("b")
	explanationOf(r, r.Served(openai.Chat, rig.Chat("one", "Hello")))
	explanationOf(r, r.Post(openai.Chat, rig.Chat("two", "Hello")))
	one, two := stateOfPage(t, r, "model=one"), stateOfPage(t, r, "model=two")
	if one.Timeline.Total.Errors != 0 || two.Timeline.Total.Errors != 1 || !strings.HasPrefix(one.Headline.Text, "down for two") {
		t.Errorf("under %v, one has %+v and two has %+v", one.Headline, one.Timeline.Total, two.Timeline.Total)
	}
}
