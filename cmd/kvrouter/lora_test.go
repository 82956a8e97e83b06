package main

import (
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/lora/loratest"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// runLora runs "kvrouter lora" against a router, and returns its output and then its error.
func runLora(t *testing.T, r *rig.Router, args ...string) string {
	t.Helper()
	return run(t, append([]string{"lora", "--admin", r.AdminURL}, args...)...)
}

// expectLora returns the groups of a pattern in a command's output. The command may fail only if the pattern says so.
func expectLora(t *testing.T, r *rig.Router, line, pattern string) []string {
	t.Helper()
	output := runLora(t, r, strings.Fields(line)...)
	match := regexp.MustCompile(pattern).FindStringSubmatch(output)
	if match == nil || strings.Contains(output, "error: ") != strings.Contains(pattern, "error: ") {
		t.Fatalf("lora %s printed:\n%s\nwant %s", line, output, pattern)
	}
	return match
}

func TestLoraCommandsManageAnAdaptersWholeLife(t *testing.T) {
	r, dir := rig.Serve(t, rig.Workers(t, 1, sim.Config{})), t.TempDir()
	t.Chdir(dir)
	expect := func(line, pattern string) []string { t.Helper(); return expectLora(t, r, line, pattern) }
	write := func(name, text string) { loratest.Write(t, dir, map[string][]byte{name: []byte(text)}) }
	for _, weights := range []string{"one", "two"} {
		loratest.Write(t, filepath.Join(dir, weights), loratest.Files(sim.DefaultModel, weights))
	}

	expect("list", "No adapter is registered")
	one := expect("add org/a one", `org/a is at version (\w{12}), on the base model demo`)[1]
	two := expect("add org/a two", `version (\w{12})`)[1]
	expect("add org/a missing", "error: there is no adapter at")
	rig.Eventually(t, "the list shows both versions", func() bool { return strings.Count(runLora(t, r, "list"), "a ready") == 2 })
	expect("list", `org/a +`+two+` +demo .*a ready \(`+one+`\).*/two\n`)
	expect("history org/a", two+` +current .*\n`+one+` +earlier `)
	expect("rollback org/a", one)
	expect("rollback org/a "+two[:6]+" --json", `"digest": "`+two)
	expect("remove org/a", "is removed")
	expect("history org/a", two+" +removed")
	expect("remove org/a", "error: no adapter is registered")
	expect("remove ../router/workers", "error: .*starts with a dot")
	expect("rollback org/a", two)

	write("all.yaml", runLora(t, r, "export"))
	write("all.json", runLora(t, r, "export", "--json"))
	write("broken.yaml", "adapters: [{name: b, uri: one}, {name: c, uri: missing}]")
	write("new.yaml", "adapters: [{name: b, uri: two}]")
	expect("apply -f all.yaml", "org/a +unchanged")
	expect("apply -f broken.yaml --prune", `b +added .*\nc +failed +there is no adapter.*\nerror: not every`)
	expect("apply -f new.yaml --prune", `b +updated .*\norg/a +removed`)
	expect("apply -f all.json --json", `"result": "added"`)
}
