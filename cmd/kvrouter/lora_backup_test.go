package main

import (
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/kvrouter/kvrouter/internal/lora/loratest"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestABackupRestoresEveryHistoryHoweverItWasSaved(t *testing.T) {
	r, dir := rig.Serve(t, rig.Workers(t, 1, sim.Config{})), t.TempDir()
	t.Chdir(dir)
	expect := func(r *rig.Router, line, pattern string) []string { t.Helper(); return expectLora(t, r, line, pattern) }
	add := func(name, weights string) string {
		loratest.Write(t, filepath.Join(dir, weights), loratest.Files(sim.DefaultModel, weights))
		return expect(r, "add "+name+" "+weights, `version (\w{12})`)[1]
	}
	one, two := add("org/a", "one"), add("org/a", "two")
	add("gone", "one")
	expect(r, "remove gone", "is removed")
	backup := runLora(t, r, "backup")
	fromPowerShell, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(backup, "\n", "\r\n"))
	if err != nil {
		t.Fatal(err)
	}
	loratest.Write(t, dir, map[string][]byte{
		"plain": []byte(backup), "utf16": []byte(fromPowerShell), "half": []byte(backup[:len(backup)/2]),
		"edited": []byte(strings.Replace(backup, "org/a", "org/c", 1)), "list": []byte(runLora(t, r, "export", "--json")),
	})

	// A router that has reported a loss, and has no worker yet.
	lossy := t.TempDir()
	loratest.Write(t, filepath.Join(lossy, "registry"), map[string][]byte{"default.loss": []byte("a disk failed")})
	fresh := rig.Start(t, "--state-dir", lossy)
	for file, cause := range map[string]string{"half": "cut short", "edited": "checksum is wrong", "list": "lora apply"} {
		expect(fresh, "restore "+file, "error: .*nothing was restored.*"+cause)
	}
	reports := func(loss int) {
		t.Helper()
		if !strings.Contains(fresh.Metrics(), fmt.Sprintf("kvrouter_registry_loss %d\n", loss)) {
			t.Errorf("kvrouter_registry_loss is not %d", loss)
		}
	}
	reports(1)
	expect(fresh, "restore utf16", "2 of the backup's 2")
	reports(0)
	expect(fresh, "history org/a", two+` +current .*\n`+one+` +earlier `)
	expect(fresh, "history gone", " removed ")
	expect(fresh, "restore plain", "^0 of the backup's 2")

	three := add("org/a", "three")
	add("later", "one")
	expect(r, "remove org/a", "is removed")
	expect(r, "restore plain", "org/a is restored.\n1 of")
	expect(r, "history org/a", two+` +current .*\n`+three+` +earlier .*\n`+one)
	expect(r, "list", `later .*\norg/a `)

	r.Do(http.MethodPost, r.AdminURL+"/v1/aliases", rig.Body{"name": "chat", "targets": []rig.Body{{"model": "demo", "weight": 1}}})
	loratest.Write(t, dir, map[string][]byte{"aliased": []byte(runLora(t, r, "backup"))})
	r.Do(http.MethodDelete, r.AdminURL+"/v1/aliases/chat", nil)
	add("chat", "two")
	expect(r, "restore aliased", "chat is restored.\n1 of")
	expect(r, "restore aliased", "^0 of")
	expect(r, "history chat", two)
}
