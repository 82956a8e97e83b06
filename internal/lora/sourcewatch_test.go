package lora

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kvrouter/kvrouter/internal/lora/loratest"
)

func TestAProblemEndsWithItsAdapter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, sources := filepath.Join(t.TempDir(), "a"), localSources()
		catalog := runCatalog(t, &memoryStore{}, sources)
		add := func() {
			check(t, catalog.Commit(t.Context(), must(sources.Inspect(t.Context(), "a", loratest.Write(t, dir, loratest.Files(base, "w")), ""))))
		}
		add()
		check(t, os.RemoveAll(dir))
		time.Sleep(90 * time.Second)
		if names := catalog.WithProblem(SourceMissing); !slices.Equal(names, []string{"a"}) || !must(catalog.watch.RemoveIfMissing(t.Context(), "a")) {
			t.Fatalf("it was not pruned; the missing ones are %v", names)
		}
		if names := catalog.problems.names(); len(names) > 0 {
			t.Errorf("problems are still held for %v", names)
		}
		add()
		if adapter, _ := catalog.Adapter("a"); adapter.Problem != (Problem{}) {
			t.Errorf("added again, it has the problem %+v", adapter.Problem)
		}
	})
}
