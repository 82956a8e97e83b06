package lora

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"lukechampine.com/blake3"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

const (
	configFile  = "adapter_config.json"
	weightsFile = "adapter_model.safetensors"

	copyBytes = 1 << 20 // BLAKE3 is several times faster on large writes

	maxReads    = 8
	readTimeout = 10 * time.Minute
)

// adapterFiles are the only names that are ever read, sorted. Trainers leave
// checkpoints, optimizer state and model cards beside them.
var adapterFiles = []string{
	configFile, "adapter_model.bin", "adapter_model.pt", weightsFile, "added_tokens.json", "new_embeddings.safetensors",
}

func isPickle(name string) bool {
	return strings.HasSuffix(name, ".bin") || strings.HasSuffix(name, ".pt")
}

// listing is the adapter files that a URI held at one moment.
type listing struct {
	uri     string
	folder  folder
	objects []object // sorted by name
}

func (s *Sources) list(ctx context.Context, uri string) (listing, error) {
	place, err := s.locate(uri)
	if err != nil {
		return listing{}, err
	}
	all, err := place.list(ctx)
	if err != nil {
		return listing{}, unreadable(uri, err)
	}
	if repository, ok := place.(*hubFolder); ok {
		uri = repository.uri()
	}
	byName := map[string]object{}
	for _, candidate := range all {
		byName[candidate.name] = candidate
	}
	_, safe := byName[weightsFile]
	found := listing{uri: uri, folder: place}
	for _, name := range adapterFiles {
		if candidate, ok := byName[name]; ok && (!safe || !isPickle(name)) {
			found.objects = append(found.objects, candidate)
		}
	}
	return found, nil
}

// stamp changes when a file does, and costs no download.
func (l listing) stamp() string { return digestOf(fmt.Append(nil, l.uri, l.objects))[:32] }

// Inspect reads and checks the adapter at uri, and returns it as a version of name.
// It writes nothing. An empty baseModel is filled in from adapter_config.json, which may also name none.
func (s *Sources) Inspect(ctx context.Context, name, uri, baseModel string) (Version, error) {
	if err := CheckName(name); err != nil {
		return Version{}, err
	}
	return s.inTurn(ctx, func(ctx context.Context) (Version, error) {
		found, err := s.list(ctx, uri)
		if err != nil {
			return Version{}, err
		}
		return s.read(ctx, name, baseModel, found)
	})
}

// inTurn bounds how many adapters are read at once, and for how long.
func (s *Sources) inTurn(ctx context.Context, read func(context.Context) (Version, error)) (Version, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	select {
	case s.reads <- struct{}{}:
		defer func() { <-s.reads }()
		return read(ctx)
	case <-ctx.Done():
		return Version{}, ctx.Err()
	}
}

func (s *Sources) read(ctx context.Context, name, baseModel string, found listing) (Version, error) {
	if !plainModel(baseModel) {
		return Version{}, apierror.Invalid("base_model", "base_model must be at most %d bytes of printable text", maxModelBytes)
	}
	version := Version{Name: name, URI: found.uri, Created: time.Now().UTC().Truncate(time.Second)}
	for _, listed := range found.objects {
		version.Files = append(version.Files, File{Name: listed.name, Size: listed.size})
	}
	if err := s.admit(version); err != nil {
		return Version{}, err
	}
	for i, file := range version.Files {
		head := fileHead{name: file.Name}
		digest, err := copyFile(ctx, &head, found.folder, file)
		if errors.Is(err, errResized) {
			return Version{}, invalid("%s in %s changed while it was read; try again when the upload is done", file.Name, found.uri)
		}
		if err != nil {
			return Version{}, unreadable(found.uri, fmt.Errorf("%s: %w", file.Name, err))
		}
		version.Files[i].Digest = digest
		switch {
		case bytes.HasPrefix(head.data, []byte("version https://git-lfs")):
			err = errors.New("is a Git LFS pointer, not the file itself; run git lfs pull")
		case file.Name == configFile:
			version.TrainedOn, err = checkConfig(head.data, file.Size)
		case strings.HasSuffix(file.Name, ".safetensors"):
			err = checkSafetensors(head.data, file.Size)
		}
		if err != nil {
			return Version{}, invalid("%s in %s %v", file.Name, found.uri, err)
		}
	}
	if baseModel != "" {
		version.BaseModel, version.TrainedOn, version.Overruled = baseModel, "", version.TrainedOn
	} else {
		version.BaseModel = version.TrainedOn
	}
	version.Digest = manifestDigest(version.Files)
	return version, nil
}

// admit applies the rules that need only names and sizes. Router and agent each apply their own.
func (s *Sources) admit(v Version) error {
	has := func(match func(string) bool) bool {
		return slices.ContainsFunc(v.Files, func(file File) bool { return match(file.Name) })
	}
	tooLarge := func(file File) bool { return file.Size < 0 || file.Size > s.config.MaxBytes }
	switch {
	case len(v.Files) == 0:
		return invalid("there is no adapter at %s; name the folder that holds %s", v.URI, configFile)
	case !has(func(name string) bool { return name == configFile }):
		return invalid("%s has no %s", v.URI, configFile)
	case !has(func(name string) bool { return name == weightsFile || isPickle(name) }):
		return invalid("%s has no %s", v.URI, weightsFile)
	case has(isPickle) && !s.config.AllowPickle:
		return invalid("the weights at %s are a pickle, which can run code when loaded; save them as %s, or pass --lora-allow-pickle", v.URI, weightsFile)
	case slices.ContainsFunc(v.Files, tooLarge) || v.Size() > s.config.MaxBytes:
		return invalid("the adapter at %s is %d bytes, over the limit of %d", v.URI, v.Size(), s.config.MaxBytes)
	}
	return nil
}

var errResized = errors.New("the file is not of the size expected")

// copyFile copies a file of a known size, and returns its digest.
func copyFile(ctx context.Context, to io.Writer, from folder, file File) (string, error) {
	body, err := from.open(ctx, file.Name)
	if err != nil {
		return "", err
	}
	defer body.Close()
	hasher := blake3.New(digestDigits/2, nil)
	reader := contextReader{ctx, io.LimitReader(body, file.Size+1)}
	size, err := io.CopyBuffer(io.MultiWriter(to, hasher), reader, make([]byte, min(copyBytes, file.Size+1)))
	if err == nil && size != file.Size {
		err = errResized
	}
	return hex.EncodeToString(hasher.Sum(nil)), err
}

// contextReader stops a copy from a local file, which takes no context.
type contextReader struct {
	ctx context.Context
	io.Reader
}

func (r contextReader) Read(buffer []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	return r.Reader.Read(buffer)
}
