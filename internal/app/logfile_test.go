package app

import (
	"os"
	"path/filepath"
	"testing"
)

func TestALogChangesFilesOnlyBetweenLines(t *testing.T) {
	var r Router
	defer r.Close()
	path := filepath.Join(t.TempDir(), "log")
	file, err := r.appendTo("request-log", path)
	if err != nil {
		t.Fatal(err)
	}
	for i, piece := range []string{"one\ntw", "o", "!\nthree\n"} {
		if n, err := file.Write([]byte(piece)); n != len(piece) || err != nil {
			t.Fatal(n, err)
		}
		if i == 0 && (os.Rename(path, path+".1") != nil || file.reopen() != nil) {
			t.Fatal("the log was not rotated")
		}
	}
	for name, want := range map[string]string{path + ".1": "one\ntwo!\n", path: "three\n"} {
		if got, _ := os.ReadFile(name); string(got) != want {
			t.Errorf("%s has %q, want %q", name, got, want)
		}
	}
}
