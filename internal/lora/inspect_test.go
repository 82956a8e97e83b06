package lora

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/lora/loratest"
)

const base = "acme/base-7b"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantRefusal(t *testing.T, err error, status int, cause string) {
	t.Helper()
	refusal, ok := errors.AsType[*apierror.Error](err)
	if !ok || refusal.Kind.HTTPStatus() != status || !strings.Contains(refusal.Message, cause) {
		t.Errorf("got %#v, want status %d and a message with %q", err, status, cause)
	}
}

// sourcesWith sets AWS's variables to env and no others, and keeps the SDK from this machine's files and metadata service.
func sourcesWith(t *testing.T, config SourceConfig, env map[string]string) *Sources {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	t.Setenv("AWS_CONFIG_FILE", os.DevNull)
	t.Setenv("AWS_SHARED_CREDENTIALS_FILE", os.DevNull)
	for name, value := range env {
		t.Setenv(name, value)
	}
	return must(NewSources(config))
}

func localSources() *Sources { return must(NewSources(SourceConfig{})) }

func mockSources(t *testing.T) (*loratest.S3, *Sources) {
	s3 := loratest.NewS3(t)
	return s3, sourcesWith(t, SourceConfig{}, s3.Env())
}

// localVersion writes an adapter to a new folder and inspects it.
func localVersion(t *testing.T, name, weights string) Version {
	return must(localSources().Inspect(t.Context(), name, loratest.Write(t, t.TempDir(), loratest.Files(base, weights)), ""))
}

func TestDigestDependsOnTheAdapterFilesAlone(t *testing.T) {
	s3, sources := mockSources(t)
	files := loratest.Files(base, "one")
	local := must(sources.Inspect(t.Context(), "a", loratest.Write(t, filepath.Join(t.TempDir(), "with space"), files), ""))
	maps.Copy(files, map[string][]byte{"": nil, "README.md": {1}, "adapter_model.bin": {2}, "checkpoint-5/" + loratest.Weights: {3}})
	remote := must(sources.Inspect(t.Context(), "a", s3.Put("team/a", files)+"/", "served"))

	if local.Digest != remote.Digest || len(s3.Gets()) != 2 {
		t.Errorf("digests %s and %s, downloads %v", local.Digest, remote.Digest, s3.Gets())
	}
	if local.BaseModel != base || remote.BaseModel != "served" || remote.Overruled != base {
		t.Errorf("base models: %+v and %+v", local, remote)
	}
	if localVersion(t, "a", "two").EngineName() == local.EngineName() {
		t.Error("new weights kept the engine name")
	}
	var sent Version
	check(t, json.Unmarshal(must(json.Marshal(local)), &sent))
	if !reflect.DeepEqual(sent, local) || sent.Check() != nil {
		t.Errorf("JSON turned %+v into %+v", local, sent)
	}
}

func TestEngineNamesAreSafeAndDistinct(t *testing.T) {
	safe := regexp.MustCompile(`^[A-Za-z0-9._-]{1,100}$`)
	seen := map[string]string{}
	long := strings.Repeat("x", 150)
	for _, name := range []string{"a_b", "a/b", "a:b", "ft:org:job@2", "客户", "用户", long + "1", long + "2"} {
		check(t, CheckName(name))
		engineName := Version{Name: name, Digest: digestOf(nil)}.EngineName()
		if !safe.MatchString(engineName) || !IsEngineName(engineName) || IsEngineName(name) || seen[engineName] != "" {
			t.Errorf("%q became %q; seen before for %q", name, engineName, seen[engineName])
		}
		seen[engineName] = name
	}
}

func TestBadNamesAndURIsAreRefusedBeforeAnyRead(t *testing.T) {
	s3, sources := mockSources(t)
	good := s3.Put("a", loratest.Files(base, "w"))
	for _, name := range []string{
		"", ".", "..", "../marker", "/marker", "a/../b", "a/", "a//b", `a\b`, "a b", "a\n", "a\x00", "a%2e", "a*", "\xff",
		strings.Repeat("a", 201), "a.kvr-0123456789abcdef",
	} {
		_, err := sources.Inspect(t.Context(), name, good, "")
		wantRefusal(t, err, http.StatusBadRequest, "name")
	}
	for uri, cause := range map[string]string{
		"":                           "must be file://",
		"/a/folder":                  "must be file://",
		"gs://user:secret@bucket/a":  "must be file://",
		"file://relative/a":          "three slashes",
		"file:///a/../b":             "plain path",
		"file:///a/%2e%2e/b":         "plain path",
		"s3://":                      "not a bucket",
		"s3:///a":                    "not a bucket",
		"s3://../a":                  "not a bucket",
		"s3://user:secret@adapters/": "cannot hold credentials",
		"s3://adapters//a":           "empty",
		"s3://adapters/b/../a":       "..",
		"s3://adapters/a\n":          "printable",
		"hf://repo":                  "hf://OWNER/REPO",
		"hf://owner/../repo":         "hf://OWNER/REPO",
		"hf://owner/repo@%2e%2e":     "revision",
	} {
		_, err := sources.Inspect(t.Context(), "a", uri, "")
		wantRefusal(t, err, http.StatusBadRequest, cause)
		if err != nil && strings.Contains(err.Error(), "secret") {
			t.Errorf("the error repeats a password: %v", err)
		}
	}
	if s3.LastHeader("Authorization") != "" {
		t.Error("S3 was asked")
	}
}

func TestKeysThatLeaveThePrefixAreRefused(t *testing.T) {
	for _, key := range []string{"../marker", "x/../../marker", "/marker", "", `..\marker`} {
		s3, sources := mockSources(t)
		files := loratest.Files(base, "w")
		files[key] = []byte("overwritten")
		_, err := sources.Inspect(t.Context(), "a", s3.Put("a", files), "")
		wantRefusal(t, err, http.StatusBadRequest, "not a plain path")
		if len(s3.Gets()) != 0 {
			t.Errorf("key %q: downloaded %v", key, s3.Gets())
		}
	}
}

func TestAPrefixDoesNotTakeInItsSiblings(t *testing.T) {
	s3, sources := mockSources(t)
	s3.Put("a/10", loratest.Files(base, "ten"))
	for _, uri := range []string{"s3://adapters/a/1", "s3://adapters/a", "s3://adapters"} {
		_, err := sources.Inspect(t.Context(), "a", uri, "")
		wantRefusal(t, err, http.StatusBadRequest, "no adapter at")
	}
	_, err := sources.Inspect(t.Context(), "a", "s3://other/a", "")
	wantRefusal(t, err, http.StatusBadRequest, "bucket other does not exist")

	one := must(sources.Inspect(t.Context(), "a", s3.Put("a/1", loratest.Files(base, "one")), ""))
	if one.Digest != localVersion(t, "a", "one").Digest {
		t.Errorf("a/1 was read as %+v", one)
	}
}

func TestBrokenFilesAreRefusedWithTheirCause(t *testing.T) {
	good := loratest.Files(base, "weights")
	weights := string(good[loratest.Weights])
	const absent = "absent"
	for _, c := range []struct{ file, content, cause string }{
		{loratest.Config, absent, "has no adapter_config.json"},
		{loratest.Config, "{", "not a valid config"},
		{loratest.Config, "{}", "does not describe a LoRA"},
		{loratest.Config, "\ufeff" + string(good[loratest.Config]), "byte order mark"},
		{loratest.Config, `{"peft_type":"PREFIX_TUNING"}`, "only LORA"},
		{loratest.Weights, absent, "has no adapter_model.safetensors"},
		{loratest.Weights, "", "too short"},
		{loratest.Weights, weights[:20], "cut short"},
		{loratest.Weights, weights[:len(weights)-1], "promises 7 bytes of tensors, and it holds 6"},
		{loratest.Weights, "PK\x03\x04 a pickle under another name", "not a safetensors file"},
		{loratest.Weights, "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
		{loratest.Weights, strings.Repeat("x", 1000), "over the limit of 1000"},
	} {
		files := maps.Clone(good)
		if files[c.file] = []byte(c.content); c.content == absent {
			delete(files, c.file)
		}
		_, err := must(NewSources(SourceConfig{MaxBytes: 1000})).Inspect(t.Context(), "a", loratest.Write(t, t.TempDir(), files), "")
		wantRefusal(t, err, http.StatusBadRequest, c.cause)
	}
}

func TestAHeaderLongerThanOneReadIsChecked(t *testing.T) {
	header := `{"__metadata__":{"note":"` + strings.Repeat("x", 3*copyBytes/2) + `"},"w":{"data_offsets":[0,1]}}`
	files := loratest.Files(base, "")
	files[loratest.Weights] = append([]byte{byte(len(header)), byte(len(header) >> 8), byte(len(header) >> 16), 0, 0, 0, 0, 0}, header+"w"...)
	_, err := localSources().Inspect(t.Context(), "a", loratest.Write(t, t.TempDir(), files), "")
	check(t, err)
}

func TestPicklesNeedPermissionOnRouterAndAgent(t *testing.T) {
	uri := loratest.Write(t, t.TempDir(), map[string][]byte{loratest.Config: loratest.Files(base, "")[loratest.Config], "adapter_model.bin": {1}})
	_, err := localSources().Inspect(t.Context(), "a", uri, "")
	wantRefusal(t, err, http.StatusBadRequest, "--lora-allow-pickle")

	allowing := must(NewSources(SourceConfig{AllowPickle: true}))
	v := must(allowing.Inspect(t.Context(), "a", uri, ""))
	must(NewFileStore(t.TempDir(), allowing, 0).Acquire(t.Context(), v))
	_, err = NewFileStore(t.TempDir(), localSources(), 0).Acquire(t.Context(), v)
	wantRefusal(t, err, http.StatusBadRequest, "--lora-allow-pickle")
}

func TestFolderURIsStayUnderTheRoots(t *testing.T) {
	top := t.TempDir()
	root, outside := filepath.Join(top, "root"), filepath.Join(top, "root2")
	files := loratest.Files(base, "w")
	inside := loratest.Write(t, filepath.Join(root, "a"), files)
	loratest.Write(t, outside, files)
	check(t, os.Symlink(outside, filepath.Join(root, "folder-link")))
	loratest.Write(t, filepath.Join(root, "file-link"), map[string][]byte{loratest.Config: files[loratest.Config]})
	check(t, os.Symlink(filepath.Join(outside, loratest.Weights), filepath.Join(root, "file-link", loratest.Weights)))

	sources := must(NewSources(SourceConfig{Roots: []string{root}}))
	must(sources.Inspect(t.Context(), "a", inside, ""))
	for _, dir := range []string{outside, top + "/missing", root + "/folder-link", root + "/file-link"} {
		_, err := sources.Inspect(t.Context(), "a", must(FileURI(dir)), "")
		wantRefusal(t, err, http.StatusBadRequest, "outside the folders")
	}
	// Without roots, links are followed: the hub's cache is made of them.
	must(localSources().Inspect(t.Context(), "a", must(FileURI(root+"/file-link")), ""))
}

func TestAHubVersionStaysOnItsCommit(t *testing.T) {
	commit := strings.Repeat("c", 40)
	files := loratest.Files(base, "w")
	mux := http.NewServeMux()
	mux.HandleFunc("/api/models/acme/sql/", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"sha":%q,"siblings":[{"rfilename":"best/%s"},{"rfilename":"best/%s","size":%d},{"rfilename":"%[3]s","size":9}]}`,
			commit, loratest.Config, loratest.Weights, len(files[loratest.Weights]))
	})
	mux.HandleFunc("/acme/sql/resolve/"+commit+"/best/{file}", func(w http.ResponseWriter, r *http.Request) {
		_, _ = w.Write(files[r.PathValue("file")])
	})
	server := httptest.NewServer(mux)
	defer server.Close()
	for name, value := range map[string]string{"HF_ENDPOINT": server.URL, "HF_HOME": t.TempDir(), "HF_TOKEN": "test", "HF_HUB_OFFLINE": ""} {
		t.Setenv(name, value)
	}

	sources := localSources()
	v := must(sources.Inspect(t.Context(), "sql", "hf://acme/sql/best", ""))
	if v.URI != "hf://acme/sql@"+commit+"/best" || v.Digest != localVersion(t, "sql", "w").Digest {
		t.Errorf("got %+v", v)
	}
	must(NewFileStore(t.TempDir(), sources, 0).Acquire(t.Context(), v))
	_, err := sources.Inspect(t.Context(), "sql", "hf://acme/missing", "")
	wantRefusal(t, err, http.StatusBadRequest, "not found")
}

func TestAHubURINamesItsRevisionAndFolder(t *testing.T) {
	for uri, want := range map[string][2]string{
		"hf://acme/sql@v1/a/b":             {"v1", "a/b"},
		"hf://acme/sql@refs/pr/12":         {"refs/pr/12", ""},
		"hf://acme/sql@refs/pr/12/best":    {"refs/pr/12", "best"},
		"hf://acme/sql@refs%2Fpr%2F1/best": {"refs/pr/1", "best"},
		"hf://acme/sql@refs/convert/x/a":   {"refs/convert/x", "a"},
		"hf://acme/sql/refs/pr/1":          {"", "refs/pr/1"},
	} {
		if got := must(localSources().locate(uri)).(*hubFolder); got.repo != "acme/sql" || [2]string{got.revision, got.dir} != want {
			t.Errorf("%s is %s at %q in %q", uri, got.repo, got.revision, got.dir)
		}
	}
}

func BenchmarkInspect(b *testing.B) {
	const size = 64 << 20
	uri, sources := loratest.Write(b, b.TempDir(), loratest.Files(base, strings.Repeat("w", size))), localSources()
	b.SetBytes(size)
	for b.Loop() {
		must(sources.Inspect(b.Context(), "a", uri, ""))
	}
}
