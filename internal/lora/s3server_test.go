package lora

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sync/errgroup"

	"github.com/kvrouter/kvrouter/internal/lora/loratest"
)

// startSeaweed runs the SeaweedFS that "make test-s3" installs, and returns the variables that lead to it.
func startSeaweed(t *testing.T) map[string]string {
	weed := os.Getenv("KVROUTER_TEST_WEED")
	if weed == "" {
		t.Skip("needs SeaweedFS; run make test-s3")
	}
	dir := t.TempDir()
	loratest.Write(t, dir, map[string][]byte{
		"s3.json": []byte(`{"identities":[{"name":"test","credentials":[{"accessKey":"test","secretKey":"right"}],"actions":["Admin","Read","List","Write"]}]}`),
	})
	args := []string{
		"server", "-s3", "-dir=" + dir, "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=64",
		"-volume.max=32", "-volume.minFreeSpace=0", "-s3.config=" + dir + "/s3.json", "-s3.port.iceberg=0",
		"-filer.localSocket=" + dir + "/filer.sock", "-s3.localSocket=" + dir + "/s3.sock",
	}
	var listeners []net.Listener
	for _, flag := range []string{"s3.port", "s3.port.grpc", "master.port", "master.port.grpc", "volume.port", "volume.port.grpc", "filer.port", "filer.port.grpc"} {
		listener := must(net.Listen("tcp", "127.0.0.1:0"))
		listeners = append(listeners, listener)
		args = append(args, fmt.Sprintf("-%s=%d", flag, listener.Addr().(*net.TCPAddr).Port))
	}
	for _, listener := range listeners {
		listener.Close()
	}
	server := exec.CommandContext(t.Context(), weed, args...)
	var log bytes.Buffer
	server.Dir, server.Stderr = dir, &log
	check(t, server.Start())
	t.Cleanup(func() {
		_ = server.Wait() // killed when the test's context ended
		if t.Failed() {
			t.Logf("SeaweedFS said:\n%s", log.Bytes()[max(0, log.Len()-4000):])
		}
	})
	return map[string]string{"AWS_ENDPOINT_URL": "http://" + listeners[0].Addr().String(), "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "right"}
}

func TestARealS3Server(t *testing.T) {
	env := startSeaweed(t)
	sources := sourcesWith(t, SourceConfig{}, env)
	client := must(sources.s3.home()).Client
	starting, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	for err := errDown; err != nil; err = client.MakeBucket(starting, "adapters", minio.MakeBucketOptions{}) {
		if !sleep(starting, 200*time.Millisecond) {
			t.Fatalf("the server did not start: %v", err)
		}
	}
	upload := func(t *testing.T, prefix string, files map[string][]byte) string {
		var uploads errgroup.Group
		uploads.SetLimit(8)
		for name, data := range files {
			uploads.Go(func() error {
				_, err := client.PutObject(t.Context(), "adapters", prefix+"/"+name, bytes.NewReader(data), int64(len(data)), minio.PutObjectOptions{})
				return err
			})
		}
		check(t, uploads.Wait())
		return "s3://adapters/" + prefix
	}

	t.Run("a name resolves to its own prefix, and is fetched whole", func(t *testing.T) {
		large := strings.Repeat("uploaded in parts", 1<<20)
		upload(t, "team/a/1", loratest.Files(base, large))
		upload(t, "team/a/10", loratest.Files(base, "ten"))
		catalog := runCatalog(t, &memoryStore{}, sources, must(ParseResolvers([]string{"s3://adapters/team"}, sources))...)
		v := must(catalog.finder.Resolve(t.Context(), "a/1"))
		wantWeights(t, must(NewFileStore(t.TempDir(), sources, 0).Acquire(t.Context(), v)), large)
		wantUnknown(t, catalog, "a")
		wantUnknown(t, catalog, "a/2")
	})
	t.Run("files past the first page of a listing are found", func(t *testing.T) {
		files := loratest.Files(base, "paged")
		for i := range 1100 {
			files[fmt.Sprintf("%04d.log", i)] = nil
		}
		if v := must(sources.Inspect(t.Context(), "a", upload(t, "odd prefix+%20é", files), "")); v.Digest != localVersion(t, "a", "paged").Digest {
			t.Errorf("got %+v", v)
		}
	})
	t.Run("replaced files are a new version, and the old one is refused", func(t *testing.T) {
		one := must(sources.Inspect(t.Context(), "b", upload(t, "b", loratest.Files(base, "one")), ""))
		two := must(sources.Inspect(t.Context(), "b", upload(t, "b", loratest.Files(base, "two")), ""))
		store := NewFileStore(filepath.Join(t.TempDir(), "store"), sources, 0)
		_, err := store.Acquire(t.Context(), one)
		wantRefusal(t, err, http.StatusConflict, "has changed since")
		wantWeights(t, must(store.Acquire(t.Context(), two)), "two")
	})
	t.Run("a wrong secret and a missing bucket are named", func(t *testing.T) {
		_, err := sources.Inspect(t.Context(), "b", "s3://missing/b", "")
		wantRefusal(t, err, http.StatusBadRequest, "bucket missing does not exist")
		wrong := maps.Clone(env)
		wrong["AWS_SECRET_ACCESS_KEY"] = "wrong"
		_, err = sourcesWith(t, SourceConfig{}, wrong).Inspect(t.Context(), "b", "s3://adapters/b", "")
		wantRefusal(t, err, http.StatusBadGateway, "check the AWS credentials")
	})
}
