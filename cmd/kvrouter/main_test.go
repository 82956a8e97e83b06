package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/kvrouter/kvrouter/internal/app"
	"github.com/kvrouter/kvrouter/internal/lora/loratest"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// run runs a command in this process, and returns its output followed by "error: " and its error, if it fails.
func run(t *testing.T, args ...string) string {
	t.Helper()
	command, err := app.Parse(&commands{}, args)
	if err != nil {
		t.Fatal(err)
	}
	output, err := os.Create(filepath.Join(t.TempDir(), "output"))
	if err != nil {
		t.Fatal(err)
	}
	defer output.Close()
	defer func(stdout *os.File) { os.Stdout = stdout }(os.Stdout)
	os.Stdout = output
	command.BindTo(t.Context(), (*context.Context)(nil))
	if err := command.Run(); err != nil {
		return read(t, output.Name()) + "error: " + err.Error()
	}
	return read(t, output.Name())
}

// expectPrinted matches what run returns, followed by "no error" if the command succeeds.
func expectPrinted(t *testing.T, pattern string, args ...string) {
	t.Helper()
	got := run(t, args...)
	if !strings.Contains(got, "error: ") {
		got += "no error"
	}
	if !regexp.MustCompile("(?s)" + pattern).MatchString(got) {
		t.Errorf("%q printed:\n%s\nwant %s", args, got, pattern)
	}
}

func TestHelpAndTheVersionCanBeAskedForInTheUsualWays(t *testing.T) {
	for typed, want := range map[string]string{
		"": "--help", "help": "--help", "help lora add": "lora add --help", "--version": "version", "query help": "query help",
	} {
		if got := strings.Join(spelledOut(strings.Fields(typed)), " "); got != want {
			t.Errorf("%q is taken as %q, want %q", typed, got, want)
		}
	}
}

func TestEveryFlagSaysWhatItTakesAndDoes(t *testing.T) {
	_ = kong.Visit(kong.Must(&commands{}).Model, func(node kong.Visitable, next kong.Next) error {
		if f, ok := node.(*kong.Flag); ok && (!strings.HasSuffix(f.Help, ".") || f.PlaceHolder == "" && !f.IsBool()) {
			t.Errorf("--%s needs a placeholder, and a sentence of help", f.Name)
		}
		return next(nil)
	})
}

func TestAMistypedCommandIsShownItsUsage(t *testing.T) {
	for typed, want := range map[string]string{
		"frobnicate":        `^Usage: kvrouter <command>.*\nCommands: demo, serve, .*\nRun "kvrouter --help"`,
		"workers delete a":  `^Usage: kvrouter workers <command>.*\nCommands: list, add, remove, drain, undrain\nRun "kvrouter workers --help"`,
		"lora apply a.yaml": `^Usage: kvrouter lora apply --file=FILE.*\nRun "kvrouter lora apply --help"`,
		"serve --config .":  `^$`,
	} {
		_, err := app.Parse(&commands{}, strings.Fields(typed), kong.Name("kvrouter"))
		if got := usageAfter(err); err == nil || !regexp.MustCompile(want).MatchString(got) {
			t.Errorf("%q fails with %v, and then:\n%s", typed, err, got)
		}
	}
}

func TestAMistakeIsNamedWithWhatToDo(t *testing.T) {
	w, dir := rig.Worker(t, sim.Config{APIKey: "secret"}), t.TempDir()
	hung := rig.Worker(t, sim.Config{Faults: sim.Faults{Hang: true}})
	admin, taken := "--admin="+rig.Serve(t, nil).Ports.Admin, strings.TrimPrefix(w.URL(), "http://")
	loratest.Write(t, dir, map[string][]byte{"empty": {}, "two": []byte("key:  a\nhash: b\n"), "trace": overloadingTrace()})
	t.Chdir(dir)
	for typed, want := range map[string]string{
		"sim --listen " + taken:                          "--listen .*already in use; give a free HOST:PORT",
		"sim --listen 9000":                              "--listen 9000: .*missing port.*HOST:PORT",
		"sim --api-key-file empty":                       "--api-key-file empty: the file is empty",
		"workers --token-file two " + admin:              "--token-file two: .*on one line",
		"workers drain " + w.URL() + " " + admin:         "there is no worker .*kvrouter workers lists their ids",
		"query hello --token-ids 1 " + admin:             "give one of a prompt, --request FILE and --token-ids",
		"lora canary a 10% " + admin:                     `no adapter is registered as "a"`,
		"replay trace --plot missing/plot.svg":           "--plot: .*missing: no such file",
		"replay trace --target " + w.URL():               "--target .*401.*--api-key-file",
		"doctor --worker " + w.URL():                     "Fix: give the engine's key with --worker-key-file",
		"doctor --timeout 200ms --worker " + hung.Spec(): "error: .*within --timeout 200ms",
	} {
		expectPrinted(t, want, strings.Fields(typed)...)
	}
	expectPrinted(t, "error: name a worker", "workers", "undrain", "", admin)
}

func TestALikelySlipIsWarnedOfAndStopsNothing(t *testing.T) {
	admin, dir := "--admin="+rig.Serve(t, rig.Workers(t, 1, sim.Config{})).Ports.Admin, t.TempDir()
	loratest.Write(t, dir, map[string][]byte{"curly": []byte("adapters:\n- {name: a, uri: absent, base_model: “m”}")})
	t.Setenv("KVROUTER_MODEL", "m") // as in a router's own container
	defer func(stdin, stderr *os.File) { os.Stdin, os.Stderr = stdin, stderr }(os.Stdin, os.Stderr)
	for _, c := range []struct{ typed, input, printed, warning string }{
		{"doctor " + admin, "", "no error$", `^$`},
		{"doctor --tokenizer builtin --worker-ca a " + admin, "", "no error$", `^--tokenizer has no effect without --worker.*\n--worker-ca has no`},
		{"tokenize --tokenizer builtin", `{"prompt":"a"}`, "no error$", `^$`},
		{"tokenize --tokenizer builtin", "a\n\nb\n", "no error$", `^2 of 2 requests failed`},
		{"lora apply --file " + filepath.Join(dir, "curly") + " " + admin, "", "not every adapter", `^line 2: curly quotes`},
	} {
		loratest.Write(t, dir, map[string][]byte{"input": []byte(c.input)})
		input, err1 := os.Open(filepath.Join(dir, "input"))
		warnings, err2 := os.Create(filepath.Join(dir, "warnings"))
		if err := errors.Join(err1, err2); err != nil {
			t.Fatal(err)
		}
		os.Stdin, os.Stderr = input, warnings
		expectPrinted(t, c.printed, strings.Fields(c.typed)...)
		input.Close()
		warnings.Close()
		if got := read(t, warnings.Name()); !regexp.MustCompile(c.warning).MatchString(got) {
			t.Errorf("%s warned %q, want %s", c.typed, got, c.warning)
		}
	}
}
