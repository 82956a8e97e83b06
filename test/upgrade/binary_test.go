//go:build upgrade

package upgrade

import (
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// A binary is the path of a kvrouter.
type binary string

var (
	releaseDir = os.Getenv("KVROUTER_RELEASE")
	release    = binary(filepath.Join(releaseDir, "bin", "kvrouter"))
	current    binary
)

func TestMain(m *testing.M) {
	path, err := filepath.Abs("../../bin/kvrouter")
	if err != nil || releaseDir == "" {
		log.Fatal("these tests need the binaries that make test-upgrade builds")
	}
	current = binary(path)
	m.Run()
}

func (b binary) String() string {
	if b == release {
		return "the release"
	}
	return "this code"
}

// run returns what a command prints.
func (b binary) run(t *testing.T, args ...string) string {
	t.Helper()
	return output(t, exec.CommandContext(t.Context(), string(b), args...))
}

// output fails the test unless the command succeeds.
func output(t *testing.T, command *exec.Cmd) string {
	t.Helper()
	var complaints strings.Builder
	command.Stderr = &complaints
	printed, err := command.Output()
	if err != nil {
		t.Fatalf("%v: %v\n%s%s", command.Args, err, printed, &complaints)
	}
	return string(printed)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	check(t, err)
	return string(data)
}

func writeFile(t *testing.T, text string) (path string) {
	t.Helper()
	path = filepath.Join(t.TempDir(), "file")
	check(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}
