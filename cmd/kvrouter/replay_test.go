package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/kvrouter/kvrouter/internal/replay"
	"github.com/kvrouter/kvrouter/internal/sim"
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
		"--workers":              {"--workers=0"},
		"--cache-tokens":         {"--cache-tokens=100"},
		"--rate must":            {"--rate=NaN"},
		"nothing to scale":       {"--rate=5"},
		"--warm-up":              {"--warm-up=1"},
		`"fastest"`:              {"--policy=cost,fastest"},
		"the trace itself":       {"--plot", trace},
		"--target: ":             {"--target=ftp://127.0.0.1"},
		"--slow-workers":         {"--slow-workers=9"},
		"--prefill-workers must": {"--prefill-workers=8"},
		"--split always needs":   {"--split=always"},
		"--link-speed":           {"--link-speed=25"},
		"--slowdown":             {"--slowdown=0"},
		"--clients sets":         {"--clients=4", "--capacity"},
		"--time-unit":            {"--time-unit=h"},
		"--overlap-credit":       {"--overlap-credit=-1"},
		"--host-tokens":          {"--host-tokens=-1"},
		"--replicas":             {"--replicas=0"},
		"line 1":                 {"--block-tokens=1024"},
		"do not fit":             {"--cache-tokens=512"},
	} {
		if err := parseReplay(t, append(args, trace)...).Run(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v: got %v, want %q", args, err, want)
		}
	}
}

// A shell's <(command) is a pipe, and an empty one is how a script says that there is no key.
func TestReplayTakesItsKeyFromAPipe(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	trace := filepath.Join(t.TempDir(), "trace.jsonl")
	check(os.WriteFile(trace, []byte(`{"timestamp":0,"input_length":600,"output_length":1,"hash_ids":[1,2]}`), 0o600))
	for _, key := range []string{"secret", ""} {
		target, err := sim.Start(sim.Config{Speedup: sim.Instant, APIKey: key})
		check(err)
		reader, writer, err := os.Pipe()
		check(err)
		t.Cleanup(func() { _, _ = target.Close(), reader.Close() })
		_, err = fmt.Fprintln(writer, key)
		check(err)
		check(writer.Close())
		check(parseReplay(t, trace, "--target", target.URL(), "--api-key-file", fmt.Sprint("/dev/fd/", reader.Fd())).Run(t.Context()))
	}
}

func TestReplayDoubtsATraceWhoseRateSuggestsSeconds(t *testing.T) {
	const line = `{"chat_id":%d,"parent_chat_id":-1,"timestamp":%v,"input_length":20,"output_length":1,"hash_ids":[1,2]}` + "\n"
	path := filepath.Join(t.TempDir(), "trace.jsonl")
	if err := os.WriteFile(path, fmt.Appendf(nil, line+line, 1, 61.25, 2, 61.75), 0o600); err != nil {
		t.Fatal(err)
	}
	for unit, wantRate := range map[string]float64{"": 2000, "ms": 2000, "s": 2} {
		command := parseReplay(t, path, "--block-tokens=16", "--time-unit="+unit)
		trace, err := command.readTrace()
		if err != nil {
			t.Fatal(err)
		}
		if doubt := command.doubtTimes(trace); trace.Rate() != wantRate || strings.Contains(doubt, "--time-unit s") != (unit == "") {
			t.Errorf("in %q: %v a second, and the doubt %q", unit, trace.Rate(), doubt)
		}
	}
}
