// Package lora knows which adapters exist and where their files are.
//
// A public name points at an immutable Version, identified by the digest of its
// files. The Catalog keeps the names, Resolvers find names that nobody
// registered, Sources reads files from folders, S3 and the Hugging Face Hub, and
// a FileStore keeps verified copies for an engine to load. All four are safe for
// concurrent use. Errors meant for users are *openai.Error.
package lora

import (
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"time"
	"unicode"

	"lukechampine.com/blake3"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Version is one immutable set of an adapter's files. Its JSON form is stored in
// the registry and sent to agents.
type Version struct {
	Name      string    `json:"name"`
	Digest    string    `json:"digest"` // BLAKE3 of the manifest, in hex
	URI       string    `json:"uri"`
	BaseModel string    `json:"base_model"`           // the model to serve it on; empty if nothing names one
	TrainedOn string    `json:"trained_on,omitempty"` // the model that adapter_config.json names
	Created   time.Time `json:"created"`
	Files     []File    `json:"files"` // the manifest, sorted by name
}

// File is one entry of a version's manifest.
type File struct {
	Name   string `json:"name"`
	Size   int64  `json:"size"`
	Digest string `json:"digest"` // BLAKE3, in hex
}

const (
	maxNameBytes = 200
	digestDigits = 64

	// An engine name is a stem, this mark and the start of the digest.
	engineMark   = ".kvr-"
	engineDigits = 16
	maxStemBytes = 64
)

// EngineName is what engines call this version. It changes with the files, so new
// weights never meet KV that the old ones computed.
func (v Version) EngineName() string {
	// SGLang splits a model at a colon, and vLLM joins names with commas.
	stem := strings.Map(func(r rune) rune {
		if r < unicode.MaxASCII && (unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune("._-", r)) {
			return r
		}
		return '_'
	}, v.Name)
	if stem != v.Name || len(stem) > maxStemBytes {
		stem = stem[:min(len(stem), maxStemBytes)] + "-" + digestOf([]byte(v.Name))[:8]
	}
	return stem + engineMark + v.Digest[:min(len(v.Digest), engineDigits)]
}

// IsEngineName reports whether name has the form that EngineName returns. Such a
// name is never a public one.
func IsEngineName(name string) bool {
	mark := len(name) - engineDigits - len(engineMark)
	return mark > 0 && strings.HasPrefix(name[mark:], engineMark) && isHex(name[len(name)-engineDigits:])
}

// Stem returns the part of an engine-side name that all versions of an adapter share.
func Stem(engineName string) string {
	if at := strings.LastIndex(engineName, engineMark); at >= 0 {
		return engineName[:at]
	}
	return engineName
}

// Size is the total of the version's files, in bytes.
func (v Version) Size() int64 {
	var total int64
	for _, file := range v.Files {
		total += file.Size
	}
	return total
}

func (v Version) same(other Version) bool {
	return v.Digest == other.Digest && v.URI == other.URI && v.BaseModel == other.BaseModel
}

// Check refuses a version that Inspect could not have made. One that passes is
// safe to build paths from.
func (v Version) Check() error {
	if err := CheckName(v.Name); err != nil {
		return err
	}
	for i, file := range v.Files {
		if !slices.Contains(adapterFiles, file.Name) || file.Size < 0 || (i > 0 && v.Files[i-1].Name >= file.Name) {
			return invalid("adapter %q lists the file %q, which does not belong in its manifest", v.Name, file.Name)
		}
	}
	if len(v.Files) == 0 || v.Digest != manifestDigest(v.Files) {
		return invalid("the digest of adapter %q is not that of its manifest", v.Name)
	}
	return nil
}

// CheckName refuses what cannot be an adapter's public name. A name is made of
// parts between slashes, so that it can also be a path under a resolver's prefix.
func CheckName(name string) error {
	if name == "" || len(name) > maxNameBytes {
		return openai.Invalid("lora_name", "an adapter's name must be 1 to %d bytes long", maxNameBytes)
	}
	for _, r := range name {
		if !unicode.In(r, unicode.Letter, unicode.Mark, unicode.Digit) && !strings.ContainsRune("._-:@+=/", r) {
			return openai.Invalid("lora_name", "adapter name %q holds %q; use letters, digits and . _ - : @ + = /", name, r)
		}
	}
	for part := range strings.SplitSeq(name, "/") {
		if part == "" || part[0] == '.' {
			return openai.Invalid("lora_name", "adapter name %q has a part that is empty or starts with a dot", name)
		}
	}
	if IsEngineName(name) {
		return openai.Invalid("lora_name", "adapter name %q ends like the names that engines are given; drop the %s ending", name, engineMark)
	}
	return nil
}

// Serves reports whether a worker serves the model that an adapter's config names.
// Trainers and engines spell one model as a hub id, a folder or a hub cache entry,
// so only the model's own name is compared, without its owner or case.
func Serves(info worker.Info, model string) bool {
	want := bareModel(model)
	matches := func(served string) bool { return served != "" && strings.EqualFold(bareModel(served), want) }
	return matches(info.Model) || matches(info.Tokenizer) || slices.ContainsFunc(info.Aliases, matches)
}

func bareModel(model string) string {
	model = strings.ReplaceAll(model, `\`, "/")
	for part := range strings.SplitSeq(model, "/") {
		if strings.HasPrefix(part, "models--") {
			return part[strings.LastIndex(part, "--")+len("--"):]
		}
	}
	return path.Base(model)
}

func manifestDigest(files []File) string {
	manifest := []byte("kvrouter adapter 1\n")
	for _, file := range files {
		manifest = fmt.Appendf(manifest, "%s %d %s\n", file.Digest, file.Size, file.Name)
	}
	return digestOf(manifest)
}

func digestOf(data []byte) string {
	sum := blake3.Sum256(data)
	return hex.EncodeToString(sum[:])
}

func isHex(text string) bool { return strings.Trim(text, "0123456789abcdef") == "" }

// invalid blames the adapter: asking again will not help until its files change.
func invalid(format string, args ...any) *openai.Error {
	return openai.Refuse(http.StatusBadRequest, "invalid_adapter", format, args...)
}

// unreadable blames the source, unless err already says who is at fault.
func unreadable(uri string, err error) *openai.Error {
	if refusal, ok := errors.AsType[*openai.Error](err); ok {
		return refusal
	}
	return openai.Refuse(http.StatusBadGateway, "adapter_source_failed", "cannot read %s: %v", uri, err)
}
