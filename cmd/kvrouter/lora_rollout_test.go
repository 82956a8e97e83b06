package main

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/lora/loratest"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestCanaryAndAliasCommands(t *testing.T) {
	r, dir := rig.Serve(t, rig.Workers(t, 1, sim.Config{}), "--lora-refresh", "50ms"), t.TempDir()
	t.Chdir(dir)
	for _, weights := range []string{"one", "two"} {
		loratest.Write(t, filepath.Join(dir, weights), loratest.Files(sim.DefaultModel, weights))
	}
	printed := func(line string) string { return run(t, append(strings.Fields(line), "--admin", r.AdminURL)...) }
	expect := func(steps ...string) {
		t.Helper()
		for i := 0; i < len(steps); i += 2 {
			if output := printed(steps[i]); !regexp.MustCompile(steps[i+1]).MatchString(output) {
				t.Fatalf("%s printed:\n%s\nwant %s", steps[i], output, steps[i+1])
			}
		}
	}
	expect(
		"lora add org/a one --canary 5", "error: .*no current version",
		"lora add org/a one --min-workers 1", "kept loaded on 1",
		"lora add org/a one --canary 5", "error: .*already the current",
		"lora add org/a two --canary 101", "error: .*from 0 to 100",
		"lora add org/a two --canary 0", "gets 0% of new",
		"lora canary org/a 100", "gets 100% of new",
		"lora add org/a one", "gets 100% of new", // as a repeated apply does
		"lora export", "min_workers: 1",
		"alias set org/a demo", "error: .*name of an adapter",
		"alias set demo org/a", "error: workers serve",
		"alias set team/chat demo=1 nobody=1", `error: no worker serves the model "nobody"`,
		"alias set team/chat demo=1 org/a", "error: .*MODEL=WEIGHT",
		"alias set team/chat demo=0", "error: .*weight above 0",
		"alias set team/chat demo=NaN", "error: .*must be from 0",
		"alias set team/chat demo=0 org/a=3", "sends 100% of its new conversations to org/a",
		"alias set other team/chat", "error: .*is an alias",
		"lora add team/chat one", "error: .*name of an alias",
	)
	r.Served(openai.Chat, rig.Chat("team/chat", "Hello").With("stream", true))
	rig.Eventually(t, "both lists count the request", func() bool {
		const counted = ` +100% +1 +0 \(0.0%\) +[\d.]+m?s +[\d.]+m?s`
		return regexp.MustCompile(`(?s)canary +\w{12}` + counted + `.*team/chat +org/a` + counted).MatchString(printed("lora list") + printed("alias list"))
	})
	expect(
		"alias remove team/chat", "is removed",
		"alias remove team/chat", "error: no alias",
		"lora abort org/a", `^org/a is at version [^\n]*\nIt is kept`,
		"lora promote org/a", "error: .*has no canary",
		"lora rollback org/a", "error: .*no earlier version",
		"lora add org/a two --canary 10", "gets 10%",
		"lora promote org/a", `^org/a is at version [^\n]*\nIt is kept`,
		"lora keep org/a 0", `^org/a is at version [^\n]*\n$`,
		"lora history org/a", `current .*/two\n.*earlier .*/one\n`,
		"lora prune", "Nothing was removed",
	)
	if err := os.RemoveAll("two"); err != nil {
		t.Fatal(err)
	}
	rig.Eventually(t, "the list offers to remove it", func() bool { return strings.Contains(printed("lora list"), "kvrouter lora prune") })
	expect("lora prune", "org/a is removed", "lora list", "No adapter")
}
