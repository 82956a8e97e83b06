package main

import (
	"context"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/kvrouter/kvrouter/internal/app"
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
