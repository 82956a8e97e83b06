package main

import (
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/alecthomas/kong"

	"github.com/kvrouter/kvrouter/internal/app"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/replay"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// surface lists all that can be typed after a command, a line for each: subcommands, arguments, and flags with
// their short forms, variables and choices.
func surface(command *kong.Node, path string) (lines []string) {
	for _, argument := range command.Positional {
		lines = append(lines, path+" <"+argument.Name+">")
	}
	for _, f := range command.Flags {
		name := path + " --" + f.Name
		lines = append(lines, name)
		if f.Short != 0 {
			lines = append(lines, name+" -"+string(f.Short))
		}
		if f.Tag.Negatable != "" {
			lines = append(lines, name+" can be negated")
		}
		for _, variable := range f.Envs {
			if path == "kvrouter serve" || path == "kvrouter agent" || path == "kvrouter workers drain" {
				lines = append(lines, name+" $"+variable)
			}
		}
		for _, choice := range f.EnumSlice() {
			if choice != "" {
				lines = append(lines, name+"="+choice)
			}
		}
	}
	for _, child := range command.Children {
		lines = append(append(lines, path+" "+child.Name), surface(child, path+" "+child.Name)...)
	}
	return lines
}

func currentSurface(t *testing.T) []string {
	parsed, err := app.Parse(&commands{}, []string{"version"})
	if err != nil {
		t.Fatal(err)
	}
	return surface(parsed.Model.Node, "kvrouter")
}

const releasedCommands = "testdata/released-commands.txt"

func readLines(t *testing.T, path string) []string {
	return strings.Split(strings.TrimSpace(read(t, path)), "\n")
}

// requireReleased fails for each line of a list that current lacks. Such a list is only ever added to, by make pin.
func requireReleased(t *testing.T, path string, current []string) {
	t.Helper()
	released := readLines(t, path)
	for _, line := range released {
		if !slices.Contains(current, line) {
			t.Errorf("%s was released, and is gone", line)
		}
	}
	if os.Getenv("KVROUTER_PIN") != "" {
		all := slices.Compact(slices.Sorted(slices.Values(slices.Concat(released, current))))
		if err := os.WriteFile(path, []byte(strings.Join(all, "\n")+"\n"), 0o600); err != nil {
			t.Fatal(err)
		}
	}
}

func TestEveryReleasedCommandFlagAndVariableRemains(t *testing.T) {
	requireReleased(t, releasedCommands, currentSurface(t))
}

func TestEveryReleasedConfigKeyRemains(t *testing.T) {
	for command, text := range map[string]string{
		"serve": "models: [{name: m, aliases: [a], tokenizer: t, chat-template: c, template-variables: {}}]\n",
		"agent": "",
	} {
		for _, line := range readLines(t, releasedCommands) {
			if key, ok := strings.CutPrefix(line, "kvrouter "+command+" --"); ok && key != "config" && !strings.ContainsAny(key, " =") {
				text += key + ":\n"
			}
		}
		if !strings.Contains(text, "\nstate-dir:\n") {
			t.Fatalf("the keys of %s were not found", command)
		}
		underscores := strings.ReplaceAll(text, "-", "_")
		for _, spelling := range []string{text, underscores, strings.Replace(text, "worker:\n", "workers:\n", 1)} {
			path := filepath.Join(t.TempDir(), "config.yaml")
			if err := os.WriteFile(path, []byte(spelling), 0o600); err != nil {
				t.Fatal(err)
			}
			if _, err := app.Parse(&commands{}, []string{command, "--config", path}); err != nil {
				t.Errorf("%s: %v", command, err)
			}
		}
	}
}

// The first release added two versions of acme/sql, and added and removed another adapter. Their sources are gone,
// so they can be served only from the folder's own copies.
func TestTheFirstReleasesStateFolderOpensWhole(t *testing.T) {
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS("testdata/released-state")); err != nil {
		t.Fatal(err)
	}
	r := rig.Serve(t, rig.Workers(t, 1, sim.Config{}), "--state-dir", dir)
	expect := func(pattern string, args ...string) {
		t.Helper()
		expectPrinted(t, pattern+".*no error$", append([]string{"lora", "--admin", r.AdminURL}, args...)...)
	}
	rig.Eventually(t, "the registry is read", func() bool { return strings.Contains(runLora(t, r, "list"), "acme/sql") })
	expect(`d1dcc7f2470c +current +2026-12-25T08:33:04Z .*/two\n36f2e2681b6a +earlier .*/one\n`, "history", "acme/sql")
	expect("44940f5bdbd3 +removed", "history", "gone")
	r.Served(openai.Completions, rig.Body{"model": "acme/sql", "prompt": "a"})
	expect("version 36f2e2681b6a, on the base model demo", "rollback", "acme/sql")
	expect("version 44940f5bdbd3", "rollback", "gone")
}

// The first release recorded three requests, was restarted, and recorded two more.
func TestTheFirstReleasesTraceOpensWhole(t *testing.T) {
	trace, err := parseReplay(t, "testdata/released-trace.jsonl", "--keep-bursts").readTrace()
	if err != nil {
		t.Fatal(err)
	}
	want := []replay.Request{
		{Input: 1100, Output: 3, Blocks: []uint32{1, 2, 3}},
		{At: 52 * time.Millisecond, Input: 1600, Output: 5, Blocks: []uint32{1, 2, 4, 5}},
		{At: 98 * time.Millisecond, Input: 1100, Output: 7, Blocks: []uint32{6, 7, 8}, Adapter: "1e3fb11683eaa2"},
		{At: 98 * time.Millisecond, Input: 1100, Output: 2, Blocks: []uint32{9, 10, 11}},
		{At: 156 * time.Millisecond, Input: 1100, Output: 4, Blocks: []uint32{9, 10, 11}},
	}
	if !reflect.DeepEqual(trace.Requests, want) {
		t.Errorf("got %+v, want %+v", trace.Requests, want)
	}
}
