package lora

import (
	"net/http"
	"testing"
)

func TestARecordThatNoRouterWroteIsNotRestored(t *testing.T) {
	backups := NewBackups(NewTable(TableConfig{Store: &memoryStore{}}))
	targets := []Target{{Model: "m", Weight: 1}}
	for cause, record := range map[string]Record{
		"bytes long":        {Alias: &Alias{}},
		"another name":      {Name: "a", Alias: &Alias{Name: "b", Targets: targets}},
		"an adapter and an": {Name: "a", Versions: []Version{localVersion(t, "a", "w")}, Alias: &Alias{Name: "a", Targets: targets}},
	} {
		_, err := backups.Restore(t.Context(), record)
		wantRefusal(t, err, http.StatusBadRequest, cause)
	}
}
