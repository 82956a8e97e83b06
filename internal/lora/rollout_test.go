package lora

import (
	"encoding/json"
	"net/http"
	"testing"
)

func TestTheFirstReleaseReadsOnlyTheCurrentVersionOfACanarysRecord(t *testing.T) {
	catalog := runCatalog(t, &memoryStore{}, localSources())
	one, two := localVersion(t, "a", "one"), localVersion(t, "a", "two")
	check(t, catalog.Commit(t.Context(), one))
	check(t, catalog.StartCanary(t.Context(), two, 100))
	var released struct {
		Deleted  bool      `json:"deleted"`
		Versions []Version `json:"versions"`
	}
	check(t, json.Unmarshal(must(json.Marshal(catalog.record("a"))), &released))
	if released.Deleted || len(released.Versions) != 1 || released.Versions[0].Digest != one.Digest {
		t.Errorf("it reads %+v", released)
	}
}

func TestPromotingACanaryThatWasReplacedDuringItsLoadIsRefused(t *testing.T) {
	catalog := runCatalog(t, &memoryStore{}, localSources())
	one, two := localVersion(t, "a", "one"), localVersion(t, "a", "two")
	check(t, catalog.Commit(t.Context(), one))
	check(t, catalog.StartCanary(t.Context(), two, 5))
	check(t, catalog.StartCanary(t.Context(), localVersion(t, "a", "three"), 5))
	wantRefusal(t, catalog.Promote(t.Context(), two), http.StatusConflict, "replaced")
	wantCurrent(t, catalog, one)
}
