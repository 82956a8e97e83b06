package loratest

import (
	"encoding/xml"
	"fmt"
	"hash/crc32"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

// Bucket is the mock's only bucket.
const Bucket = "adapters"

// pageSize is small, so that every listing of an adapter is paged.
const pageSize = 1

// S3 is a mock that lists and gets objects, including under keys that a real
// server would refuse. It is safe for concurrent use.
type S3 struct {
	URL string

	mu      sync.Mutex
	objects map[string][]byte
	gets    map[string]int
	cut     bool
	header  http.Header
}

// NewS3 starts a mock on loopback, for as long as the test runs.
func NewS3(t testing.TB) *S3 {
	s := &S3{objects: map[string][]byte{}, gets: map[string]int{}}
	server := httptest.NewServer(s)
	t.Cleanup(server.Close)
	s.URL = server.URL
	return s
}

// Env returns the AWS variables that lead to the mock.
func (s *S3) Env() map[string]string {
	return map[string]string{"AWS_ENDPOINT_URL_S3": s.URL, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
}

// Put stores files under a prefix, and returns its URI.
func (s *S3) Put(prefix string, files map[string][]byte) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, data := range files {
		s.objects[prefix+"/"+name] = data
	}
	return "s3://" + Bucket + "/" + prefix
}

// CutWeights sets whether downloads of weights break off halfway.
func (s *S3) CutWeights(cut bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cut = cut
}

// Gets returns how often each key was downloaded.
func (s *S3) Gets() map[string]int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.gets)
}

// LastHeader returns a header of the latest request.
func (s *S3) LastHeader(name string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.header.Get(name)
}

// ServeHTTP lets a test put the mock behind a server of its own.
func (s *S3) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.header = r.Header
	bucket, key, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	data, exists := s.objects[key]
	switch {
	case bucket != Bucket:
		http.Error(w, "<Error><Code>NoSuchBucket</Code></Error>", http.StatusNotFound)
	case key == "":
		s.list(w, r.URL.Query().Get("prefix"), r.URL.Query().Get("continuation-token"))
	case !exists:
		http.Error(w, "<Error><Code>NoSuchKey</Code></Error>", http.StatusNotFound)
	default:
		s.gets[key]++
		w.Header().Set("Content-Length", strconv.Itoa(len(data)))
		w.Header().Set("Last-Modified", time.Now().UTC().Format(http.TimeFormat))
		if s.cut && strings.HasSuffix(key, Weights) {
			data = data[:len(data)/2]
		}
		_, _ = w.Write(data) // a client that left is no fault of the mock
	}
}

func (s *S3) list(w http.ResponseWriter, prefix, after string) {
	type object struct {
		Key, ETag string
		Size      int
	}
	var page struct {
		XMLName               xml.Name `xml:"ListBucketResult"`
		IsTruncated           bool
		NextContinuationToken string
		Contents              []object
	}
	for _, key := range slices.Sorted(maps.Keys(s.objects)) {
		if !strings.HasPrefix(key, prefix) || key <= after {
			continue
		}
		if page.IsTruncated = len(page.Contents) == pageSize; page.IsTruncated {
			break
		}
		page.NextContinuationToken = key
		page.Contents = append(page.Contents, object{key, fmt.Sprint(crc32.ChecksumIEEE(s.objects[key])), len(s.objects[key])})
	}
	_ = xml.NewEncoder(w).Encode(page) // as above
}
