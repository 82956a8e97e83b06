package lora

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode"

	"lukechampine.com/blake3"

	"github.com/kvrouter/kvrouter/internal/openai"
)

const (
	configFile  = "adapter_config.json"
	weightsFile = "adapter_model.safetensors"

	maxConfigBytes = 1 << 20
	maxHeaderBytes = 64 << 20 // a mixture of experts lists tens of thousands of tensors
	maxModelBytes  = 1024
	copyBytes      = 1 << 20 // BLAKE3 is several times faster on large writes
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
// It writes nothing. An empty baseModel is filled in from adapter_config.json.
func (s *Sources) Inspect(ctx context.Context, name, uri, baseModel string) (Version, error) {
	if err := CheckName(name); err != nil {
		return Version{}, err
	}
	found, err := s.list(ctx, uri)
	if err != nil {
		return Version{}, err
	}
	return s.read(ctx, name, baseModel, found)
}

func (s *Sources) read(ctx context.Context, name, baseModel string, found listing) (Version, error) {
	if !plainModel(baseModel) {
		return Version{}, openai.Invalid("base_model", "base_model must be at most %d bytes of printable text", maxModelBytes)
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
	version.BaseModel = cmp.Or(baseModel, version.TrainedOn)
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

// fileHead keeps as much of a file's start as its check needs.
type fileHead struct {
	name string
	data []byte
}

func (h *fileHead) Write(chunk []byte) (int, error) {
	want := uint64(maxConfigBytes)
	if len(h.data) >= 8 && strings.HasSuffix(h.name, ".safetensors") {
		want = 8 + min(binary.LittleEndian.Uint64(h.data), maxHeaderBytes)
	}
	if uint64(len(h.data)) < want {
		h.data = append(h.data, chunk...)
	}
	return len(chunk), nil
}

// checkConfig returns the base model that adapter_config.json names.
func checkConfig(data []byte, size int64) (string, error) {
	if size > maxConfigBytes {
		return "", fmt.Errorf("is over %d bytes", maxConfigBytes)
	}
	if bytes.HasPrefix(data, []byte("\ufeff")) {
		return "", errors.New("starts with a byte order mark, which engines refuse; save it as plain UTF-8")
	}
	var config struct {
		Type      string  `json:"peft_type"`
		Rank      float64 `json:"r"`
		BaseModel string  `json:"base_model_name_or_path"`
	}
	switch err := json.Unmarshal(data, &config); {
	case err != nil:
		return "", fmt.Errorf("is not a valid config: %w", err)
	case config.Type != "" && !strings.EqualFold(config.Type, "LORA"):
		return "", fmt.Errorf("has peft_type %.40q, and only LORA can be served", config.Type)
	case config.Rank < 0 || (config.Rank == 0 && config.Type == ""):
		return "", errors.New("does not describe a LoRA: it needs peft_type LORA and a positive rank r")
	case !plainModel(config.BaseModel):
		return "", errors.New("has a base_model_name_or_path that is not a model's name")
	}
	return config.BaseModel, nil
}

func plainModel(model string) bool {
	return len(model) <= maxModelBytes && !strings.ContainsFunc(model, unicode.IsControl)
}

// checkSafetensors catches an upload that was cut short, and a file of another kind.
// The format is the header's length, the header in JSON, then the tensors' bytes.
func checkSafetensors(head []byte, size int64) error {
	if len(head) < 8 {
		return errors.New("is too short to be a safetensors file")
	}
	length := binary.LittleEndian.Uint64(head)
	if length > uint64(len(head)-8) {
		return errors.New("is cut short, or is not a safetensors file")
	}
	var header map[string]json.RawMessage
	if err := json.Unmarshal(head[8:8+length], &header); err != nil {
		return errors.New("is not a safetensors file: its header is not JSON")
	}
	delete(header, "__metadata__")
	if len(header) == 0 {
		return errors.New("holds no tensors")
	}
	var end int64
	for entry := range maps.Values(header) {
		var tensor struct {
			Offsets [2]int64 `json:"data_offsets"`
		}
		if err := json.Unmarshal(entry, &tensor); err != nil {
			return errors.New("is not a safetensors file: its header does not describe tensors")
		}
		end = max(end, tensor.Offsets[1])
	}
	if held := size - 8 - int64(length); held != end {
		return fmt.Errorf("is damaged: its header promises %d bytes of tensors, and it holds %d", end, held)
	}
	return nil
}
