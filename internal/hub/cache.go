package hub

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/google/renameio/v2"
)

const (
	commitHeader     = "X-Repo-Commit"
	linkedETagHeader = "X-Linked-Etag"
	// freshnessTimeout is how long a cached answer waits for the hub to confirm it.
	freshnessTimeout = 10 * time.Second
)

// Download returns the path of a file in the cache, after fetching it unless the cache has the
// revision's current version. An empty revision means main.
//
// If the hub cannot be asked, or refuses, the cache answers alone. A file that it lacks from a
// revision that it has is then ErrNotFound, so that optional files do not stop a cached model.
func (c *Client) Download(ctx context.Context, repo, revision, file string) (path string, err error) {
	ref, err := newFileRef(repo, revision, file)
	if err != nil {
		return "", err
	}
	if path, err = c.download(ctx, ref); err != nil {
		return "", fmt.Errorf("hub: %s: %w", ref, err)
	}
	return path, nil
}

func (c *Client) download(ctx context.Context, ref fileRef) (string, error) {
	cache := repoCache(filepath.Join(c.cacheDir, "models--"+strings.ReplaceAll(ref.repo, "/", "--")))
	cachedCommit := cache.commit(ref.revision)
	cached := cache.path("snapshots", cachedCommit, ref.file)
	have := cachedCommit != "" && exists(cached)
	if have && cachedCommit == ref.revision {
		return cached, nil // a commit never changes
	}
	absent := cachedCommit != "" && exists(cache.path(".no_exist", cachedCommit, ref.file))
	asker := *c
	if have || absent {
		asker.retries = 0 // the cache can answer without waiting for a busy hub
	}
	commit, etag, err := asker.describe(ctx, ref, cachedCommit != "")
	switch {
	case err == nil && have && commit == cachedCommit:
		return cached, nil
	case err == nil:
		return c.fetch(ctx, cache, ref, commit, etag)
	case errors.Is(err, ErrNotFound) && commit != "":
		// Only a note for later calls, which a read-only cache does without.
		_ = writeAtomically(cache.path(".no_exist", commit, ref.file), strings.NewReader(""), nil)
		return "", err
	case ctx.Err() != nil:
		return "", err
	case have:
		return cached, nil
	case absent:
		return "", ErrNotFound
	case cachedCommit != "" && (c.offline || errors.Is(err, ErrDenied)) && exists(cache.path("snapshots", cachedCommit)):
		return "", fmt.Errorf("%w in the cache, and %w", ErrNotFound, err)
	}
	return "", fmt.Errorf("not in the cache at %s: %w", c.cacheDir, err)
}

// describe asks for the commit and the ETag of a file. With ErrNotFound, it returns the commit if
// only the file is missing.
func (c *Client) describe(ctx context.Context, ref fileRef, hasCache bool) (commit, etag string, err error) {
	if hasCache {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, freshnessTimeout)
		defer cancel()
	}
	answer, err := c.request(ctx, http.MethodHead, ref.urlPath(), maxDownloadBytes)
	commit = answer.header.Get(commitHeader)
	if !commitPattern.MatchString(commit) {
		commit = ""
	}
	if err != nil {
		return commit, "", err
	}
	_ = answer.body.Close()
	etag = cmp.Or(answer.header.Get(linkedETagHeader), answer.header.Get("Etag"))
	etag = strings.Trim(strings.TrimPrefix(etag, "W/"), `"`)
	if commit == "" || len(etag) > maxETagBytes || !etagPattern.MatchString(etag) {
		return "", "", fmt.Errorf("the answer lacks a valid %s or ETag: check HF_ENDPOINT", commitHeader)
	}
	return commit, etag, nil
}

// fetch stores a file's content under its ETag, links it into the commit's snapshot, and only then
// points the revision at that commit.
func (c *Client) fetch(ctx context.Context, cache repoCache, ref fileRef, commit, etag string) (string, error) {
	blob, path := cache.path("blobs", etag), cache.path("snapshots", commit, ref.file)
	if !exists(path) {
		if !exists(blob) {
			if err := c.fetchBlob(ctx, fileRef{ref.repo, commit, ref.file}, blob, etag); err != nil {
				return "", err
			}
		}
		if err := link(blob, path); err != nil {
			return "", err
		}
	}
	if cache.commit(ref.revision) == commit {
		return path, nil
	}
	return path, writeAtomically(cache.path("refs", ref.revision), strings.NewReader(commit), nil)
}

func (c *Client) fetchBlob(ctx context.Context, ref fileRef, blob, etag string) error {
	answer, err := c.request(ctx, http.MethodGet, ref.urlPath(), maxDownloadBytes)
	if err != nil {
		return err
	}
	defer func() { _ = answer.body.Close() }()
	digest := sha256.New()
	return writeAtomically(blob, io.TeeReader(answer.body, digest), func() error {
		// The ETag of a large file is its SHA-256.
		if len(etag) == 2*sha256.Size && hex.EncodeToString(digest.Sum(nil)) != etag {
			return errors.New("the download does not match its checksum")
		}
		return nil
	})
}

// repoCache is the folder of one repository in the cache.
type repoCache string

func (r repoCache) path(parts ...string) string {
	return filepath.Join(string(r), filepath.Join(parts...))
}

// commit returns the commit that the cache has for a revision, or "".
func (r repoCache) commit(revision string) string {
	if commitPattern.MatchString(revision) {
		return revision
	}
	saved, _ := os.ReadFile(r.path("refs", revision)) // no file, no commit
	return commitPattern.FindString(strings.TrimSpace(string(saved)))
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// writeAtomically creates path only if content arrives whole and passes verify, which may be nil.
func writeAtomically(path string, content io.Reader, verify func() error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithPermissions(0o666))
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if _, err = io.Copy(file, content); err == nil && verify != nil {
		err = verify()
	}
	if err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

// link makes path a relative link to blob, or a copy where the file system has no links.
func link(blob, path string) error {
	target, err := filepath.Rel(filepath.Dir(path), blob)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	if err := os.Symlink(target, path); err == nil || errors.Is(err, fs.ErrExist) && exists(path) {
		return nil
	}
	content, err := os.Open(blob)
	if err != nil {
		return err
	}
	defer func() { _ = content.Close() }()
	return writeAtomically(path, content, nil)
}
