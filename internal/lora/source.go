package lora

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"unicode"
	"unicode/utf8"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/hub"
)

// SourceConfig says what may be read. The zero value works.
type SourceConfig struct {
	// AllowPickle accepts weights that exist only as a pickle, which can run code in the engine.
	AllowPickle bool
	// InstanceMetadata lets S3 credentials come from the cloud's instance or container metadata service.
	InstanceMetadata bool
	// MaxBytes caps one adapter's files; 0 means 8 GiB.
	MaxBytes int64
	// Roots are the folders that file:// URIs must stay under, links included; none means anywhere.
	Roots []string
}

const (
	defaultMaxAdapterBytes = 8 << 30
	maxURIBytes            = 2048
	maxListed              = 10_000
)

// Sources reads adapters from file://, s3:// and hf:// URIs.
type Sources struct {
	config SourceConfig
	s3     *s3Access
	hub    func() *hub.Client
	reads  chan struct{} // one entry for each adapter that is being read
}

// NewSources checks config. It reaches no network.
func NewSources(config SourceConfig) (*Sources, error) {
	if config.MaxBytes < 0 {
		return nil, errors.New("the size cap of an adapter cannot be negative")
	}
	config.MaxBytes = cmp.Or(config.MaxBytes, defaultMaxAdapterBytes)
	config.Roots = slices.Clone(config.Roots)
	for i, root := range config.Roots {
		absolute, err := filepath.Abs(root)
		if err == nil {
			config.Roots[i], err = filepath.EvalSymlinks(absolute)
		}
		if err != nil {
			return nil, fmt.Errorf("--lora-root %s: %w", root, err)
		}
	}
	return &Sources{config: config, s3: newS3Access(config), hub: sync.OnceValue(hub.FromEnv), reads: make(chan struct{}, maxReads)}, nil
}

// folder is the place that one URI names.
type folder interface {
	// list returns what lies directly in the folder. If that does not exist, it returns nothing.
	list(ctx context.Context) ([]object, error)
	// open fails with fs.ErrNotExist if the file is not there.
	open(ctx context.Context, name string) (io.ReadCloser, error)
}

type object struct {
	name  string
	size  int64
	stamp string // changes when the content does
}

// locate checks a URI. It reads nothing from it.
func (s *Sources) locate(uri string) (folder, error) {
	if len(uri) > maxURIBytes || !utf8.ValidString(uri) || strings.ContainsFunc(uri, unicode.IsControl) {
		return nil, badURI("an adapter's URI must be at most %d bytes of printable text", maxURIBytes)
	}
	scheme, rest, _ := strings.Cut(uri, "://")
	switch strings.ToLower(scheme) {
	case "file":
		return s.locateLocal(rest)
	case "s3":
		return s.s3.locate(rest)
	case "hf":
		return s.locateHub(rest)
	}
	// The URI is not repeated, since one of another kind may hold a password or a signature.
	return nil, badURI("an adapter's URI must be file:///PATH, s3://BUCKET/PREFIX or hf://OWNER/REPO")
}

func badURI(format string, args ...any) error { return apierror.Invalid("source.uri", format, args...) }

// plainPath reports whether a relative path has no part that is empty or moves between folders.
func plainPath(relative string) bool {
	return relative != "." && fs.ValidPath(relative) && !strings.Contains(relative, `\`)
}
