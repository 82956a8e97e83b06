package lora

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"unicode"
)

// FileURI returns the file:// URI of a folder, which may be relative.
func FileURI(dir string) (string, error) {
	absolute, err := filepath.Abs(dir)
	return (&url.URL{Scheme: "file", Path: filepath.ToSlash(absolute)}).String(), err
}

var errNotAFolder = badURI("the URI names a file; name the folder that holds %s", configFile)

// localFolder is file:///PATH.
type localFolder struct {
	dir   string
	roots []string
}

func (s *Sources) locateLocal(rest string) (folder, error) {
	dir := strings.TrimPrefix(rest, "localhost")
	if decoded, err := url.PathUnescape(dir); err == nil {
		dir = decoded
	}
	if !strings.HasPrefix(dir, "/") {
		return nil, badURI("file://%s is not an absolute path; write file:///PATH, with three slashes", rest)
	}
	if slices.Contains(strings.Split(dir, "/"), "..") || strings.ContainsFunc(dir, unicode.IsControl) {
		return nil, badURI("file://%s holds .. or a control character; give the folder's plain path", rest)
	}
	return localFolder{dir: filepath.Clean(dir), roots: s.config.Roots}, nil
}

// follow resolves the links in a path and checks that it ends under a root.
func (f localFolder) follow(name string) (string, error) {
	if len(f.roots) == 0 {
		return name, nil
	}
	target, err := filepath.EvalSymlinks(name)
	if err != nil {
		target = name // so that the answer does not tell what exists outside the roots
	}
	for _, root := range f.roots {
		if relative, relErr := filepath.Rel(root, target); relErr == nil && filepath.IsLocal(relative) {
			return target, err
		}
	}
	return "", badURI("%s is outside the folders that adapters may come from", name)
}

func (f localFolder) list(context.Context) ([]object, error) {
	dir, err := f.follow(f.dir)
	var info fs.FileInfo
	if err == nil {
		info, err = os.Stat(dir)
	}
	switch {
	case errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR):
		return nil, nil
	case err != nil:
		return nil, err
	case !info.IsDir():
		return nil, errNotAFolder
	}
	var objects []object
	for _, name := range adapterFiles {
		info, err := os.Stat(filepath.Join(dir, name))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return nil, err
		}
		objects = append(objects, object{name: name, size: info.Size(), stamp: info.ModTime().UTC().String()})
	}
	return objects, nil
}

func (f localFolder) open(_ context.Context, name string) (io.ReadCloser, error) {
	target, err := f.follow(filepath.Join(f.dir, name))
	if err != nil {
		return nil, err
	}
	// Opening a pipe would wait for ever.
	if info, err := os.Stat(target); err == nil && !info.Mode().IsRegular() {
		return nil, invalid("%s in %s is not a regular file", name, f.dir)
	}
	return os.Open(target)
}
