package lora

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/lora/loratest"
)

func wantFolders(t *testing.T, dir string, want ...string) {
	t.Helper()
	entries, _ := os.ReadDir(dir)
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	if slices.Sort(want); !slices.Equal(names, want) {
		t.Errorf("the store holds %q, want %q", names, want)
	}
}

func wantWeights(t *testing.T, lease *Lease, weights string) {
	t.Helper()
	if got := must(os.ReadFile(filepath.Join(lease.Path, loratest.Weights))); !slices.Equal(got, loratest.Files(base, weights)[loratest.Weights]) {
		t.Errorf("the copy holds %q, want the weights %q", got, weights)
	}
}

func TestConcurrentCallersAndLaterRunsShareOneDownload(t *testing.T) {
	s3, sources := mockSources(t)
	s3.Put("a", loratest.Files(base, "w"))
	v, dir := localVersion(t, "a", "w"), t.TempDir()
	v.URI = "s3://adapters/a"
	store := NewFileStore(dir, sources, 0)
	var callers sync.WaitGroup
	for range 50 {
		callers.Go(func() { wantWeights(t, must(store.Acquire(t.Context(), v)), "w") })
	}
	callers.Wait()

	restarted := NewFileStore(dir, sources, 0)
	if found, ok := restarted.Find(v.EngineName()); !ok || found.Digest != v.Digest {
		t.Errorf("found %+v after a restart", found)
	}
	lease := must(restarted.Acquire(t.Context(), v))
	if gets := s3.Gets()["a/"+loratest.Weights]; gets != 1 {
		t.Errorf("%d downloads", gets)
	}
	if mode := must(os.Stat(lease.Path)).Mode().Perm(); mode != 0o755 {
		t.Errorf("an engine under another user cannot read a folder of mode %v", mode)
	}
}

func TestACutDownloadIsNeverPublished(t *testing.T) {
	s3, sources := mockSources(t)
	uri, dir := s3.Put("a", loratest.Files(base, "weights")), t.TempDir()
	v := must(sources.Inspect(t.Context(), "a", uri, ""))

	s3.CutWeights(true)
	_, err := sources.Inspect(t.Context(), "a", uri, "")
	wantRefusal(t, err, http.StatusBadGateway, "unexpected EOF")
	_, err = NewFileStore(dir, sources, 0).Acquire(t.Context(), v)
	wantRefusal(t, err, http.StatusBadGateway, "unexpected EOF")
	wantFolders(t, dir)

	// What a process leaves when it is killed halfway.
	abandoned := filepath.Join(dir, stagingPrefix+"1")
	loratest.Write(t, abandoned, map[string][]byte{loratest.Weights: []byte("wei")})
	check(t, os.Chtimes(abandoned, time.Time{}, time.Now().Add(-2*abandonedAfter)))
	s3.CutWeights(false)
	wantWeights(t, must(NewFileStore(dir, sources, 0).Acquire(t.Context(), v)), "weights")
	wantFolders(t, dir, v.Digest)
}

func TestFilesThatChangedAtTheSourceAreRefused(t *testing.T) {
	s3, sources := mockSources(t)
	v, dir := must(sources.Inspect(t.Context(), "a", s3.Put("a", loratest.Files(base, "one")), "")), t.TempDir()
	for _, weights := range []string{"two", "longer", "1"} {
		s3.Put("a", loratest.Files(base, weights))
		_, err := NewFileStore(dir, sources, 0).Acquire(t.Context(), v)
		wantRefusal(t, err, http.StatusConflict, "has changed since")
	}
	v.URI = "s3://adapters/gone"
	_, err := NewFileStore(dir, sources, 0).Acquire(t.Context(), v)
	wantRefusal(t, err, http.StatusConflict, "is missing")
	wantFolders(t, dir)
}

func TestADamagedCopyIsFetchedAgain(t *testing.T) {
	v, store := localVersion(t, "a", "one"), NewFileStore(t.TempDir(), localSources(), 0)
	for _, damage := range []func(dir string){
		func(dir string) { check(t, os.RemoveAll(filepath.Dir(dir))) },
		func(dir string) { check(t, os.Remove(filepath.Join(dir, loratest.Config))) },
		func(dir string) {
			loratest.Write(t, dir, loratest.Files(base, "two"))
			check(t, os.Chtimes(filepath.Join(dir, loratest.Weights), time.Time{}, time.Now().Add(time.Minute)))
		},
	} {
		lease := must(store.Acquire(t.Context(), v))
		wasIntact := lease.Intact()
		if damage(lease.Path); !wasIntact || lease.Intact() {
			t.Errorf("intact: %t before the damage, %t after", wasIntact, lease.Intact())
		}
		wantWeights(t, must(store.Acquire(t.Context(), v)), "one")
	}
}

func TestTheCapDropsTheLeastRecentlyUsedCopyThatNoLeaseHolds(t *testing.T) {
	a, b, c := localVersion(t, "a", "a"), localVersion(t, "b", "b"), localVersion(t, "c", "c")
	dir := t.TempDir()
	loratest.Write(t, dir, map[string][]byte{"notes.txt": {1}})
	store := NewFileStore(dir, localSources(), 2*a.Size())
	for _, v := range []Version{a, b, a} {
		must(store.Acquire(t.Context(), v)).Release()
	}
	heldC := must(store.Acquire(t.Context(), c))
	wantFolders(t, dir, a.Digest, c.Digest, "notes.txt")

	must(store.Acquire(t.Context(), a))
	if _, err := store.Acquire(t.Context(), b); !errors.Is(err, ErrStoreFull) {
		t.Errorf("with every copy leased: %v", err)
	}
	heldC.Release()
	heldC.Release()
	must(store.Acquire(t.Context(), b))
	wantFolders(t, dir, a.Digest, b.Digest, "notes.txt")

	_, err := store.Acquire(t.Context(), localVersion(t, "d", strings.Repeat("d", 1000)))
	wantRefusal(t, err, http.StatusBadRequest, "whole adapter store")
}

func TestAMalformedVersionTouchesNoFile(t *testing.T) {
	top := t.TempDir()
	loratest.Write(t, top, map[string][]byte{"marker": []byte("untouched")})
	store := NewFileStore(filepath.Join(top, "store"), localSources(), 0)
	good := localVersion(t, "a", "w")
	for _, bad := range []string{"../marker", "..", filepath.Join(top, "marker"), ""} {
		named, digested, listed := good, good, good
		named.Name, digested.Digest = bad, bad
		listed.Files = append([]File{{Name: bad}}, good.Files...)
		listed.Digest = manifestDigest(listed.Files)
		for _, v := range []Version{named, digested, listed} {
			_, err := store.Acquire(t.Context(), v)
			wantRefusal(t, err, http.StatusBadRequest, "adapter")
		}
	}
	wantFolders(t, top, "marker")
	if marker := must(os.ReadFile(filepath.Join(top, "marker"))); string(marker) != "untouched" {
		t.Errorf("the marker holds %q", marker)
	}
}
