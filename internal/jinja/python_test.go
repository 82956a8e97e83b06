package jinja

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"
)

func testFile(t testing.TB, name string) string {
	t.Helper()
	data, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// compareWithPython checks each line of reference.py's output, and counts those that we do not support.
func compareWithPython(t *testing.T, reference string) (cases int, unsupported []string) {
	t.Helper()
	variables := as[*Dict](decode(t, testFile(t, "variables.json")))
	for line := range strings.Lines(reference) {
		cases++
		pair := as[List](decode(t, line))
		source, want := as[string](pair[0]), pair[1]
		switch got, err := render(source, variables); {
		case want == nil && err == nil:
			t.Errorf("%q\n got %q, but Python raises", source, got)
		case want == nil:
		case errors.Is(err, errUnsupported):
			unsupported = append(unsupported, source)
		case err != nil || got != want:
			t.Errorf("%q\n got %q, %v\nwant %q", source, got, err, want)
		}
	}
	return cases, unsupported
}

func TestConstructsRenderAsInPython(t *testing.T) {
	cases, unsupported := compareWithPython(t, testFile(t, "constructs.jsonl"))
	if want := strings.Count(testFile(t, "constructs.txt"), "\n"); cases != want {
		t.Errorf("%d results for %d constructs: run testdata/reference.py", cases, want)
	}
	for _, source := range unsupported {
		t.Errorf("%q is unsupported", source)
	}
}

func TestRandomTemplatesRenderAsInPython(t *testing.T) {
	dir := os.Getenv("KVROUTER_PARITY_DIR")
	if dir == "" {
		t.Skip("KVROUTER_PARITY_DIR is not set: see make test-parity")
	}
	command := exec.CommandContext(t.Context(), dir+"/transformers/bin/python", "testdata/reference.py", "10000")
	command.Stderr = os.Stderr
	reference, err := command.Output()
	if err != nil {
		t.Fatal(err)
	}
	cases, unsupported := compareWithPython(t, string(reference))
	if t.Logf("%d templates, %d unsupported", cases, len(unsupported)); len(unsupported) >= cases/20 {
		t.Errorf("too many are unsupported, such as %q", unsupported[:min(10, len(unsupported))])
	}
}
