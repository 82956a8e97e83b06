package main

import (
	"testing"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestDoctorNeedsNoRouterAndFailsOnAMissingFlag(t *testing.T) {
	good := rig.Worker(t, sim.Config{Name: "good"})
	bad := rig.Worker(t, sim.Config{Name: "bad", Faults: sim.Faults{EventsOff: true, NoCachedTokens: true}})
	expectPrinted(t, `^bad: FAIL.*plain +ok +failed +failed.*--kv-events-config.*--enable-prompt-tokens-details.*good: PASS.*salted +ok +ok +ok.*error: 1 of 2 workers failed$`,
		"doctor", "--worker", good.Spec(), "--worker", bad.Spec())
	expectPrinted(t, "error: .*write --worker http://", "doctor", good.URL())
}

func TestDoctorAndExplainAskARunningRouter(t *testing.T) {
	r := rig.Serve(t, rig.Workers(t, 1, sim.Config{}))
	expectPrinted(t, `"ok": true.*"verdict": "pass".*no error$`, "doctor", "--admin", r.AdminURL, "--json")

	r.Served(openai.Completions, rig.Body{"prompt": rig.Tokens(1, 100)})
	r.Served(openai.Completions, rig.Body{"prompt": append(rig.Tokens(1, 50), rig.Tokens(2, 50)...)}, "X-Request-Id", "job#2?")
	expectPrinted(t, `prompt 100, available 48, predicted 48, delivered 48.*diverged from an earlier prompt at token 48.*What helps +put what varies.*QUEUE +PREFILL.*\na +0 +48 .*no error$`,
		"explain", "job#2?", "--admin", r.AdminURL)
	expectPrinted(t, `2 requests missed 152 of 200 .*never_seen +demo +- +100 +66%.*diverged +demo +- +52 +34% +1 +job#2\?\n\nFor diverged: put what varies.*no error$`, "explain", "--admin", r.AdminURL)
	expectPrinted(t, `"cause": "diverged"`, "explain", "job#2?", "--admin", r.AdminURL, "--json")
	expectPrinted(t, `^error: request "other" is unknown`, "explain", "other", "--admin", r.AdminURL)
}
