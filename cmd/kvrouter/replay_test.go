package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/kvrouter/kvrouter/internal/replay"
)

func parseReplay(t *testing.T, args ...string) *replayCommand {
	t.Helper()
	var command replayCommand
	if _, err := kong.Must(&command).Parse(args); err != nil {
		t.Fatal(err)
	}
	return &command
}

func TestReplayDefaultsToTheGoalThatIsMeasured(t *testing.T) {
	if got := parseReplay(t, "trace").setup(nil).Goal; got != replay.DefaultGoal {
		t.Errorf("got %+v, want %+v", got, replay.DefaultGoal)
	}
}

func TestReplayRefusesBadFlagsByName(t *testing.T) {
	trace := filepath.Join(t.TempDir(), "trace.jsonl")
	if err := os.WriteFile(trace, []byte(`{"timestamp":0,"input_length":600,"output_length":1,"hash_ids":[1,2]}`), 0o600); err != nil {
		t.Fatal(err)
	}
	for want, args := range map[string][]string{
		"--workers":        {"--workers=0"},
		"--cache-tokens":   {"--cache-tokens=100"},
		"--rate must":      {"--rate=NaN"},
		"nothing to scale": {"--rate=5"},
		"--warm-up":        {"--warm-up=1"},
		`"fastest"`:        {"--policy=cost,fastest"},
		"the trace itself": {"--plot", trace},
		"--target: ":       {"--target=ftp://127.0.0.1"},
		"line 1":           {"--block-tokens=1024"},
		"do not fit":       {"--cache-tokens=512"},
	} {
		if err := parseReplay(t, append(args, trace)...).Run(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v: got %v, want %q", args, err, want)
		}
	}
}
