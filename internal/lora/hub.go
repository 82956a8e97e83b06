package lora

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/kvrouter/kvrouter/internal/hub"
)

// hubFolder is hf://OWNER/REPO[@REVISION][/FOLDER].
type hubFolder struct {
	client   *hub.Client
	maxBytes int64
	repo     string
	revision string // list replaces it with its commit
	dir      string
}

// slashedRevision matches the two kinds of revision that the hub's own URIs write with plain slashes.
var slashedRevision = regexp.MustCompile(`^([^/]+/[^/@]+@)refs/(?:(pr)/(\d+)|(convert)/([\w.-]+))(/|$)`)

func (s *Sources) locateHub(rest string) (folder, error) {
	rest = strings.TrimSuffix(rest, "/")
	parts := strings.SplitN(slashedRevision.ReplaceAllString(rest, "${1}refs%2F$2$4%2F$3$5$6"), "/", 3)
	if len(parts) < 2 || !plainPath(rest) || strings.ContainsAny(parts[0], "@:") {
		return nil, badURI("a hub URI must be hf://OWNER/REPO[@REVISION][/FOLDER]")
	}
	name, escaped, _ := strings.Cut(parts[1], "@")
	revision, err := url.PathUnescape(escaped) // as in refs%2Fpr%2F1
	if err != nil || name == "" || (revision != "" && !plainPath(revision)) {
		return nil, badURI("hf://%s does not name a repository and a revision", rest)
	}
	return &hubFolder{
		client: s.hub(), maxBytes: s.config.MaxBytes,
		repo: parts[0] + "/" + name, revision: revision, dir: strings.Join(parts[2:], ""),
	}, nil
}

// uri names the commit once the folder has been listed, so that a later push does not change the version.
func (f *hubFolder) uri() string {
	return "hf://" + path.Join(f.repo+"@"+url.PathEscape(cmp.Or(f.revision, "main")), f.dir)
}

func (f *hubFolder) list(ctx context.Context) ([]object, error) {
	commit, files, err := f.client.List(ctx, f.repo, f.revision)
	if errors.Is(err, hub.ErrNotFound) || errors.Is(err, hub.ErrDenied) {
		return nil, badURI("cannot read %s: %v", f.uri(), err)
	}
	if err != nil {
		return nil, err
	}
	f.revision = cmp.Or(commit, f.revision)
	var objects []object
	for _, file := range files {
		dir, name := path.Split(file.Path)
		if strings.TrimSuffix(dir, "/") != f.dir || !slices.Contains(adapterFiles, name) {
			continue
		}
		if file.Size == 0 {
			if file.Size, err = f.measure(ctx, name); err != nil {
				return nil, err
			}
		}
		objects = append(objects, object{name: name, size: file.Size, stamp: f.revision})
	}
	return objects, nil
}

// measure serves mirrors whose listings give no sizes.
func (f *hubFolder) measure(ctx context.Context, name string) (int64, error) {
	body, err := f.open(ctx, name)
	if err != nil {
		return 0, err
	}
	defer body.Close()
	return io.Copy(io.Discard, io.LimitReader(body, f.maxBytes+1))
}

func (f *hubFolder) open(ctx context.Context, name string) (io.ReadCloser, error) {
	body, err := f.client.Open(ctx, f.repo, f.revision, path.Join(f.dir, name))
	if errors.Is(err, hub.ErrNotFound) {
		return nil, fs.ErrNotExist
	}
	return body, err
}
