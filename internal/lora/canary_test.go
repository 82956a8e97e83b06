package lora

import (
	"encoding/json"
	"net/http"
	"testing"
)

func TestTheFirstReleaseReadsOnlyTheCurrentVersionOfACanarysRecord(t *testing.T) {
	catalog := runCatalog(t, &memoryStore{}, localSources())
	canaries := NewCanaries(catalog.table)
	one, two := localVersion(t, "a", "one"), localVersion(t, "a", "two")
	check(t, catalog.Commit(t.Context(), one))
	check(t, canaries.Start(t.Context(), two, 100))
	var released struct {
		Deleted  bool      `json:"deleted"`
		Versions []Version `json:"versions"`
	}
	check(t, json.Unmarshal(must(json.Marshal(catalog.table.record("a"))), &released))
	if released.Deleted || len(released.Versions) != 1 || released.Versions[0].Digest != one.Digest {
		t.Errorf("it reads %+v", released)
	}
}

func TestPromotingACanaryThatWasReplacedDuringItsLoadIsRefused(t *testing.T) {
	catalog := runCatalog(t, &memoryStore{}, localSources())
	canaries := NewCanaries(catalog.table)
	one, two := localVersion(t, "a", "one"), localVersion(t, "a", "two")
	check(t, catalog.Commit(t.Context(), one))
	check(t, canaries.Start(t.Context(), two, 5))
	check(t, canaries.Start(t.Context(), localVersion(t, "a", "three"), 5))
	wantRefusal(t, canaries.Promote(t.Context(), two), http.StatusConflict, "replaced")
	wantCurrent(t, catalog, one)
}
