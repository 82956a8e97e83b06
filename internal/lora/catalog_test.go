package lora

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/lora/loratest"
)

// memoryStore serves one table. Package fleet tests several on real NATS.
type memoryStore struct {
	down    atomic.Bool
	records sync.Map
}

var errDown = errors.New("down")

func (s *memoryStore) Get(_ context.Context, name string) (Record, uint64, error) {
	if s.down.Load() {
		return Record{}, 0, errDown
	}
	stored, _ := s.records.Load(name)
	record, _ := stored.(Record)
	return record, record.Serial, nil
}

func (s *memoryStore) Put(_ context.Context, record Record, _ uint64) error {
	s.records.Store(record.Name, record)
	return nil
}

func (s *memoryStore) Purge(_ context.Context, name string, _ uint64) error {
	s.records.Delete(name)
	return nil
}

func (s *memoryStore) Watch(ctx context.Context, loaded func([]Record), _ func(Record)) error {
	if s.down.Load() {
		return errDown
	}
	loaded(nil)
	<-ctx.Done()
	return ctx.Err()
}

// running is a table with the types over it, as a router has them.
type running struct {
	*Catalog
	finder *Finder
	watch  *SourceWatch
}

func runCatalog(t *testing.T, store Store, sources *Sources, resolvers ...Resolver) running {
	table := NewTable(TableConfig{Store: store})
	r := running{Catalog: NewCatalog(table), finder: NewFinder(table, sources, resolvers, zap.NewNop())}
	r.watch = NewSourceWatch(r.Catalog, r.finder, 0, zap.NewNop())
	var loops sync.WaitGroup
	loops.Go(func() { table.Run(t.Context()) })
	loops.Go(func() { r.watch.Run(t.Context(), func(context.Context, Version) error { return nil }) })
	t.Cleanup(loops.Wait)
	t.Cleanup(r.finder.Close)
	return r
}

// resolve does what a request does: it has the version loaded too.
func resolve(t *testing.T, catalog running, name string) Version {
	v := must(catalog.finder.Resolve(t.Context(), name))
	catalog.finder.Loaded(v)
	return v
}

type resolverFunc func(ctx context.Context, name string) (Location, error)

func (f resolverFunc) Find(ctx context.Context, name string) (Location, error) { return f(ctx, name) }
func (resolverFunc) String() string                                            { return "function" }

func wantCurrent(t *testing.T, catalog running, want Version) {
	t.Helper()
	if got, _ := catalog.Lookup(want.Name); got.Digest != want.Digest {
		t.Errorf("%s is at %.8s, want %.8s", want.Name, got.Digest, want.Digest)
	}
}

func wantUnknown(t *testing.T, catalog running, name string) {
	t.Helper()
	if _, err := catalog.finder.Resolve(t.Context(), name); !errors.Is(err, ErrUnknown) {
		t.Errorf("resolving %q: %v, want ErrUnknown", name, err)
	}
}

func TestCommitRollbackAndRemove(t *testing.T) {
	catalog := runCatalog(t, &memoryStore{}, localSources())
	one, two := localVersion(t, "a", "one"), localVersion(t, "a", "two")
	wantHistory := func(want ...Version) {
		t.Helper()
		if got := must(catalog.History(t.Context(), "a")); !slices.EqualFunc(got, want, Version.same) {
			t.Errorf("history is %+v, want %+v", got, want)
		}
	}
	for _, v := range []Version{one, two, two} {
		check(t, catalog.Commit(t.Context(), v))
	}
	wantHistory(two, one)
	check(t, catalog.Commit(t.Context(), one))
	wantHistory(one, two)
	wantCurrent(t, catalog, one)

	check(t, catalog.Remove(t.Context(), "a"))
	if _, ok := catalog.Lookup("a"); ok || !catalog.Deleted("a") || len(catalog.List()) != 0 {
		t.Error("a removed adapter is still offered")
	}
	wantHistory(one, two)
	wantRefusal(t, catalog.Remove(t.Context(), "a"), http.StatusNotFound, `"a"`)
	_, err := catalog.History(t.Context(), "b")
	wantRefusal(t, err, http.StatusNotFound, `"b"`)

	for i := range maxHistory + 1 {
		check(t, catalog.Commit(t.Context(), localVersion(t, "a", fmt.Sprint(i))))
	}
	if history := must(catalog.History(t.Context(), "a")); len(history) != maxHistory || catalog.Deleted("a") {
		t.Errorf("%d versions kept", len(history))
	}
}

func TestResolversAreTriedInOrderAndAFailingOneHidesNone(t *testing.T) {
	s3, sources := mockSources(t)
	dir := t.TempDir()
	elsewhere := s3.Put("elsewhere", loratest.Files(base, "http"))
	service := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch name := r.FormValue("name"); {
		case r.FormValue("token") != "secret" || name == "crash" || name == "in-s3":
			w.WriteHeader(http.StatusInternalServerError)
		case name == "garbled":
			fmt.Fprint(w, "<html>")
		case name == "org/a+b" || name == "everywhere":
			fmt.Fprintf(w, `{"uri":%q,"base_model":"served"}`, elsewhere)
		default:
			http.NotFound(w, r)
		}
	}))
	defer service.Close()
	loratest.Write(t, filepath.Join(dir, "everywhere"), loratest.Files(base, "folder"))
	loratest.Write(t, filepath.Join(dir, "broken"), map[string][]byte{loratest.Config: {}})
	for _, name := range []string{"everywhere", "in-s3", "broken"} {
		s3.Put("team/"+name, loratest.Files(base, "s3"))
	}
	resolvers := must(ParseResolvers([]string{dir, service.URL + "?token=secret", "s3://adapters/team/"}, sources))
	catalog := runCatalog(t, &memoryStore{}, sources, resolvers...)

	for name, weights := range map[string]string{"everywhere": "folder", "org/a+b": "http", "in-s3": "s3"} {
		resolve(t, catalog, name)
		wantCurrent(t, catalog, localVersion(t, name, weights))
	}
	if v, _ := catalog.Lookup("org/a+b"); v.BaseModel != "served" {
		t.Errorf("the service's base model was lost: %+v", v)
	}
	for _, name := range []string{"nowhere", "../" + filepath.Base(dir) + "/everywhere", "broken/" + loratest.Config, "broken/" + loratest.Config + "/x"} {
		wantUnknown(t, catalog, name)
	}
	_, err := catalog.finder.Resolve(t.Context(), "broken")
	wantRefusal(t, err, http.StatusBadRequest, "has no adapter_model.safetensors")
	_, err = catalog.finder.Resolve(t.Context(), "crash")
	wantRefusal(t, err, http.StatusBadGateway, service.URL+" failed: it answered with status 500")
	_, err = catalog.finder.Resolve(t.Context(), "garbled")
	wantRefusal(t, err, http.StatusBadGateway, "its reply is not")

	check(t, catalog.Remove(t.Context(), "everywhere"))
	wantUnknown(t, catalog, "everywhere")
}

func TestBadResolverSpecsAreRefused(t *testing.T) {
	sources := must(NewSources(SourceConfig{Roots: []string{t.TempDir()}}))
	for spec, cause := range map[string]string{
		" ": "empty", "gs://a": "not supported", "s3://": "bucket", "http://": "not valid", t.TempDir(): "outside", "localhost:8090/resolve": "no scheme",
	} {
		if _, err := ParseResolvers([]string{spec}, sources); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%q: got %v, want %q", spec, err, cause)
		}
	}
}

func TestCallersShareOneLookupAndACancelHarmsNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		want := localVersion(t, "a", "w")
		var calls atomic.Int32
		hanging := resolverFunc(func(ctx context.Context, _ string) (Location, error) {
			<-ctx.Done()
			return Location{}, ctx.Err()
		})
		catalog := runCatalog(t, &memoryStore{}, localSources(), hanging, resolverFunc(func(ctx context.Context, _ string) (Location, error) {
			calls.Add(1)
			return Location{URI: want.URI}, ctx.Err()
		}))
		first, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := catalog.finder.Resolve(first, "a"); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("the first caller got %v", err)
		}
		var callers sync.WaitGroup
		for range 50 {
			callers.Go(func() { resolve(t, catalog, "a") })
		}
		callers.Wait()
		if wantCurrent(t, catalog, want); calls.Load() != 1 {
			t.Errorf("%d look-ups", calls.Load())
		}
	})
}

func TestMissesAreRememberedBrieflyAndFloodsAreLimited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		calls := 0
		catalog := runCatalog(t, &memoryStore{}, localSources(), resolverFunc(func(context.Context, string) (Location, error) {
			calls++
			return Location{}, ErrUnknown
		}))
		wantUnknown(t, catalog, "a")
		wantUnknown(t, catalog, "a")
		time.Sleep(2 * rememberFor)
		if wantUnknown(t, catalog, "a"); calls != 2 {
			t.Errorf("%d look-ups, want 2", calls)
		}
		var err error
		for i := range 2 * lookupBurst {
			_, err = catalog.finder.Resolve(t.Context(), fmt.Sprint("made-up-", i))
		}
		if apierror.From(err).Kind.HTTPStatus() != http.StatusTooManyRequests || calls != lookupBurst+1 {
			t.Errorf("%d look-ups, and then %v", calls, err)
		}
		for i := range 2 * maxLookups {
			time.Sleep(time.Second / lookupsPerSecond)
			wantUnknown(t, catalog, fmt.Sprint("steady-", i))
		}
	})
}

func TestAResolvedNameFollowsItsFilesUntilAUserCommits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, sources := t.TempDir(), localSources()
		catalog := runCatalog(t, &memoryStore{}, sources, must(ParseResolvers([]string{dir}, sources))...)
		upload := func(files map[string][]byte) {
			loratest.Write(t, filepath.Join(dir, "a"), files)
			time.Sleep(90 * time.Second)
		}
		upload(loratest.Files(base, "1"))
		one := resolve(t, catalog, "a")
		upload(map[string][]byte{loratest.Weights: []byte("half")})
		wantCurrent(t, catalog, one)
		upload(loratest.Files(base, "22"))
		wantCurrent(t, catalog, localVersion(t, "a", "22"))

		check(t, catalog.Commit(t.Context(), one))
		upload(loratest.Files(base, "333"))
		wantCurrent(t, catalog, one)
	})
}

func TestResolvingGoesOnWhileTheStoreIsDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		found, registered := localVersion(t, "a", "found"), localVersion(t, "b", "registered")
		store := &memoryStore{}
		store.down.Store(true)
		catalog := runCatalog(t, store, localSources(), resolverFunc(func(context.Context, string) (Location, error) {
			return Location{URI: found.URI}, nil
		}))
		_, err := catalog.finder.Resolve(t.Context(), "a")
		wantRefusal(t, err, http.StatusServiceUnavailable, "since this router started")

		store.down.Store(false)
		check(t, catalog.table.awaitSync(t.Context()))
		store.down.Store(true)
		resolve(t, catalog, "a")
		resolve(t, catalog, "b")
		wantRefusal(t, catalog.Commit(t.Context(), registered), http.StatusServiceUnavailable, "unavailable")

		// Another replica could reach the store, and its user's word outranks our resolver's.
		store.records.Store("b", Record{Name: "b", Serial: serialAfter(Record{}), Versions: []Version{registered}})
		store.down.Store(false)
		time.Sleep(2 * retryEvery)
		if _, saved := store.records.Load("a"); !saved {
			t.Error("what was resolved meanwhile was not saved")
		}
		wantCurrent(t, catalog, registered)
	})
}

func TestRemovedAdaptersLeaveRoomAndStayRemoved(t *testing.T) {
	catalog := NewCatalog(NewTable(TableConfig{Store: &memoryStore{}}))
	a, b := localVersion(t, "a", "w"), localVersion(t, "b", "w")
	for i := range maxNames - 1 {
		catalog.table.merge(Record{Name: fmt.Sprint("step-", i), Serial: 1, Versions: []Version{a}})
	}
	check(t, catalog.Commit(t.Context(), a))
	check(t, catalog.Commit(t.Context(), localVersion(t, "a", "newer")))
	wantRefusal(t, catalog.Commit(t.Context(), b), http.StatusInsufficientStorage, "limit")
	check(t, catalog.Remove(t.Context(), "a"))
	check(t, catalog.Commit(t.Context(), b))
	wantRefusal(t, catalog.Commit(t.Context(), a), http.StatusInsufficientStorage, "limit")
	if !catalog.Deleted("a") {
		t.Error("the removal was forgotten")
	}
}
