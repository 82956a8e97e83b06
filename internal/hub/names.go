package hub

import (
	"cmp"
	"fmt"
	"io/fs"
	"net/url"
	"regexp"
	"strings"
	"unicode"
)

// Lengths are checked apart, since a long counted repeat compiles to 100 KiB that every process would hold.
const maxRepoPartBytes, maxETagBytes = 96, 128

var (
	repoPattern   = regexp.MustCompile(`^(\w([\w.-]*\w)?/)?\w([\w.-]*\w)?$`)
	commitPattern = regexp.MustCompile(`^[0-9a-f]{40}$`)
	// An ETag names a file in the cache.
	etagPattern = regexp.MustCompile(`^[0-9A-Za-z][0-9A-Za-z_-]*$`)
)

// fileRef names a file of a repository. Its parts are safe in a URL and in a path.
type fileRef struct{ repo, revision, file string }

func newFileRef(repo, revision, file string) (fileRef, error) {
	revision, err := checkRevision(repo, revision)
	if err != nil {
		return fileRef{}, err
	}
	if !isRelativePath(file) {
		return fileRef{}, fmt.Errorf("hub: invalid file name %q: want a path inside the repository", file)
	}
	return fileRef{repo, revision, file}, nil
}

// checkRevision validates a repository and a revision, and returns the revision or its default.
func checkRevision(repo, revision string) (string, error) {
	owner, name, _ := strings.Cut(repo, "/")
	if max(len(owner), len(name)) > maxRepoPartBytes || !repoPattern.MatchString(repo) || strings.Contains(repo, "--") || strings.Contains(repo, "..") {
		return "", fmt.Errorf("hub: invalid repository id %q: want owner/name", repo)
	}
	if revision = cmp.Or(revision, "main"); !isRelativePath(revision) {
		return "", fmt.Errorf("hub: invalid revision %q: want a branch, tag or commit", revision)
	}
	return revision, nil
}

func isRelativePath(path string) bool {
	return len(path) <= 1024 && path != "." && fs.ValidPath(path) && !strings.Contains(path, `\`) && !strings.ContainsFunc(path, unicode.IsControl)
}

func (r fileRef) String() string { return r.repo + "@" + r.revision + "/" + r.file }

func (r fileRef) urlPath() string {
	return "/" + r.repo + "/resolve/" + url.PathEscape(r.revision) + "/" + strings.ReplaceAll(url.PathEscape(r.file), "%2F", "/")
}
