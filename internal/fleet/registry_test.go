package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/lora/loratest"
	"github.com/kvrouter/kvrouter/internal/state"
)

// registryRig is a NATS server that can be replaced under its clients.
type registryRig struct {
	t      *testing.T
	server atomic.Pointer[server.Server]
}

func newRegistryRig(t *testing.T, storeDir string) *registryRig {
	t.Parallel()
	r := &registryRig{t: t}
	r.start(&server.Options{JetStream: storeDir != "", StoreDir: storeDir})
	return r
}

func (r *registryRig) check(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *registryRig) await(what string, done func() bool) {
	r.t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func (r *registryRig) start(options *server.Options) {
	options.Host, options.Port, options.NoSigs = "127.0.0.1", server.RANDOM_PORT, true
	started, err := server.NewServer(options)
	r.check(err)
	started.Start()
	r.t.Cleanup(started.Shutdown)
	r.await("NATS is up", func() bool { return started.ReadyForConnections(time.Second) })
	r.server.Store(started)
}

func (r *registryRig) stop() {
	r.server.Load().Shutdown()
	r.server.Load().WaitForShutdown()
}

// Dial leads clients to whichever server runs now.
func (r *registryRig) Dial(network, _ string) (net.Conn, error) {
	address := r.server.Load().Addr()
	if address == nil {
		return nil, errors.New("NATS is stopped")
	}
	return net.Dial(network, address.String())
}

func (r *registryRig) registry(cluster string) *Registry {
	conn, err := nats.Connect(r.server.Load().ClientURL(), nats.SetCustomDialer(r), nats.MaxReconnects(-1), nats.ReconnectWait(20*time.Millisecond))
	r.check(err)
	r.t.Cleanup(conn.Close)
	return &Registry{keyValues{client: func() *nats.Conn { return conn }, bucket: bucketName(cluster, adaptersBucket)}, zap.NewNop()}
}

func (r *registryRig) catalog(cluster string) *lora.Catalog {
	return r.run(lora.TableConfig{Store: r.registry(cluster)})
}

func (r *registryRig) run(config lora.TableConfig) *lora.Catalog {
	table := lora.NewTable(config)
	catalog := lora.NewCatalog(table)
	var running sync.WaitGroup
	running.Go(func() { table.Run(r.t.Context()) })
	r.t.Cleanup(running.Wait)
	r.await("the table is synced", table.Synced)
	return catalog
}

func (r *registryRig) version(name, weights string) lora.Version {
	sources, err := lora.NewSources(lora.SourceConfig{})
	r.check(err)
	v, err := sources.Inspect(r.t.Context(), name, loratest.Write(r.t, r.t.TempDir(), loratest.Files("base", weights)), "")
	r.check(err)
	return v
}

func (r *registryRig) awaitList(catalog *lora.Catalog, want ...lora.Version) {
	r.t.Helper()
	r.await("the catalog lists what was committed", func() bool { return reflect.DeepEqual(catalog.List(), append([]lora.Version{}, want...)) })
}

func TestRegistryIsSharedWithinOneCluster(t *testing.T) {
	r := newRegistryRig(t, t.TempDir())
	writer, reader, stranger := r.catalog("one"), r.catalog("one"), r.catalog("two")
	v := r.version("org/客户.a:1", "w")
	r.check(writer.Commit(t.Context(), v))
	r.awaitList(reader, v)
	if err := stranger.Remove(t.Context(), v.Name); err == nil || apierror.From(err).Kind.HTTPStatus() != http.StatusNotFound {
		t.Errorf("another cluster removed it: %v", err)
	}
	r.check(reader.Remove(t.Context(), v.Name))
	r.awaitList(writer)
}

func TestRegistryLosesNoConcurrentCommit(t *testing.T) {
	r := newRegistryRig(t, t.TempDir())
	replicas := []*lora.Catalog{r.catalog("c"), r.catalog("c")}
	var writers sync.WaitGroup
	for i := range 6 {
		v := r.version("a", fmt.Sprint(i))
		writers.Go(func() {
			if err := replicas[i%2].Commit(t.Context(), v); err != nil {
				t.Error(err)
			}
		})
	}
	writers.Wait()
	history, err := r.catalog("c").History(t.Context(), "a")
	if err != nil || len(history) != 6 {
		t.Fatalf("%d versions, %v", len(history), err)
	}
	r.awaitList(replicas[0], history[0])
	r.awaitList(replicas[1], history[0])
}

func TestRegistryIsOnDiskWhenCommitReturns(t *testing.T) {
	live, killed := t.TempDir(), t.TempDir()
	r := newRegistryRig(t, live)
	// No watcher runs, so that nothing else writes while the folder is copied.
	v := r.version("a", "w")
	r.check(lora.NewCatalog(lora.NewTable(lora.TableConfig{Store: r.registry("c")})).Commit(t.Context(), v))
	r.check(os.CopyFS(killed, os.DirFS(live))) // what a kill would leave
	r.stop()
	r.start(&server.Options{JetStream: true, StoreDir: killed})
	r.awaitList(r.catalog("c"), v)
}

func TestRegistryIsRefilledWhenItLosesItsData(t *testing.T) {
	for loss, lose := range map[string]func(*registryRig, *lora.Catalog){
		"NATS comes back empty": func(r *registryRig, catalog *lora.Catalog) {
			r.stop()
			ctx, cancel := context.WithTimeout(r.t.Context(), time.Second)
			defer cancel()
			if err := catalog.Remove(ctx, "kept"); err == nil || apierror.From(err).Kind.HTTPStatus() != http.StatusServiceUnavailable {
				r.t.Errorf("with NATS down, Remove gave %v", err)
			}
			r.start(&server.Options{JetStream: true, StoreDir: r.t.TempDir()})
		},
		"the bucket is purged": func(r *registryRig, _ *lora.Catalog) {
			registry := r.registry("c")
			js, err := jetstream.New(registry.client())
			r.check(err)
			stream, err := js.Stream(r.t.Context(), "KV_"+registry.bucket)
			r.check(err)
			r.check(stream.Purge(r.t.Context()))
		},
	} {
		t.Run(loss, func(t *testing.T) {
			r := newRegistryRig(t, t.TempDir())
			writer, kept := r.catalog("c"), r.version("kept", "w")
			r.check(errors.Join(writer.Commit(t.Context(), r.version("removed", "w")), writer.Remove(t.Context(), "removed"), writer.Commit(t.Context(), kept)))
			lose(r, writer)
			r.awaitList(writer, kept)
			newcomer := r.catalog("c")
			r.awaitList(newcomer, kept)
			r.await("the tombstone is back", func() bool { return newcomer.Deleted("removed") })
		})
	}
}

func TestTheOldestRemovedNamesArePurgedFromEveryReplicaAndItsCopy(t *testing.T) {
	r, dir := newRegistryRig(t, t.TempDir()), t.TempDir()
	copied := state.OpenRegistry(dir, "c", zap.NewNop())
	copied.Store = r.registry("c")
	replicas := []*lora.Catalog{r.run(lora.TableConfig{Store: copied, RemovedKept: 2}), r.run(lora.TableConfig{Store: r.registry("c"), RemovedKept: 2})}
	kept := r.version("kept", "w")
	r.check(replicas[0].Commit(t.Context(), kept))
	for _, name := range []string{"first", "second", "third"} {
		r.check(errors.Join(replicas[0].Commit(t.Context(), r.version(name, "w")), replicas[0].Remove(t.Context(), name)))
	}
	bucket, err := r.registry("c").open(t.Context())
	r.check(err)
	r.await("the first is forgotten", func() bool {
		status, err := bucket.Status(t.Context())
		files, _ := filepath.Glob(filepath.Join(dir, "registry", "c", "*.json"))
		return err == nil && status.Values() == 3 && len(files) == 3 && !replicas[0].Deleted("first") && !replicas[1].Deleted("first")
	})
	newcomer := r.catalog("c")
	if r.awaitList(newcomer, kept); !newcomer.Deleted("second") || !newcomer.Deleted("third") {
		t.Error("a later removal is forgotten")
	}

	_, revision, err := copied.Get(t.Context(), "second")
	r.check(errors.Join(err, newcomer.Commit(t.Context(), r.version("second", "w")), r.registry("c").Purge(t.Context(), "second", revision)))
	if _, ok := r.catalog("c").Lookup("second"); !ok {
		t.Error("a purge took a record that was written after it began")
	}
}

func TestRegistryReadsItsFirstFormatAndKeepsOffNewerOnes(t *testing.T) {
	r := newRegistryRig(t, t.TempDir())
	sample, err := os.ReadFile("testdata/registry-format-1.json")
	r.check(err)
	bucket, err := r.registry("c").open(t.Context())
	r.check(err)
	for key, value := range map[string]string{"YWNtZS9zcWw": string(sample), registryKey("newer"): `{"format":2,"versions":{}}`, registryKey("damaged"): "{"} {
		_, err := bucket.PutString(t.Context(), key, value)
		r.check(err)
	}
	catalog := r.catalog("c")
	if list := catalog.List(); len(list) != 1 || list[0].URI != "s3://adapters/acme/sql" || list[0].EngineName() != "acme_sql-c25badf4.kvr-f6f557cf0162eef7" {
		t.Errorf("the sample was read as %+v", list)
	}
	record, err := decodeRecord("YWNtZS9zcWw", sample)
	r.check(err)
	if written, _ := json.MarshalIndent(storedRecord{Format: registryFormat, Record: record}, "", "  "); string(written)+"\n" != string(sample) {
		t.Errorf("the format has changed, and needs a new number:\n%s", written)
	}
	if err := catalog.Commit(t.Context(), r.version("newer", "w")); err == nil || !strings.Contains(err.Error(), "upgrade") {
		t.Errorf("overwriting a newer format gave %v", err)
	}
	r.check(catalog.Commit(t.Context(), r.version("damaged", "w")))
}

func TestRegistryNamesAServerWithoutJetStream(t *testing.T) {
	r := newRegistryRig(t, "")
	if _, _, err := r.registry("c").Get(t.Context(), "a"); err == nil || !strings.Contains(err.Error(), "(-js)") {
		t.Errorf("got %v", err)
	}
}

func TestRegistryIsReplicatedInACluster(t *testing.T) {
	t.Parallel()
	r := &registryRig{t: t}
	// JetStream demands a route of the first server too, before any other has an address.
	placeholder, err := net.Listen("tcp", "127.0.0.1:0")
	r.check(err)
	defer placeholder.Close()
	route := placeholder.Addr().String()
	for i := range registryReplicas {
		r.start(&server.Options{
			ServerName: fmt.Sprint("n", i), JetStream: true, StoreDir: t.TempDir(), Routes: []*url.URL{{Scheme: "nats", Host: route}},
			Cluster: server.ClusterOpts{Name: "nats", Host: "127.0.0.1", Port: server.RANDOM_PORT},
		})
		route = r.server.Load().ClusterAddr().String()
	}
	registry := r.registry("c")
	r.await("the bucket has every replica", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		bucket, err := registry.open(ctx)
		if err != nil {
			return false
		}
		status, err := bucket.Status(ctx)
		return err == nil && registry.replicate(ctx, status.Config()) == nil && status.Config().Replicas == registryReplicas
	})
}
