// Package lora knows which adapters exist and where their files are.
//
// A public name points at an immutable Version, identified by the digest of its
// files. The Table holds a Record for each name, and keeps them in step with a Store.
// Catalog, Canaries, Aliases and Backups read and change those records. The Finder
// asks Resolvers for names that nobody registered, and the SourceWatch checks that
// files are still there. Sources reads files from folders, S3 and the Hugging Face Hub,
// and a FileStore keeps verified copies for an engine to load. All are safe for
// concurrent use. Errors meant for users are *apierror.Error.
package lora

import (
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"lukechampine.com/blake3"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

// Version is one immutable set of an adapter's files. Its JSON form is stored in
// the registry and sent to agents.
type Version struct {
	Name      string    `json:"name"`
	Digest    string    `json:"digest"` // BLAKE3 of the manifest, in hex
	URI       string    `json:"uri"`
	BaseModel string    `json:"base_model"`           // the model to serve it on; empty if nothing names one
	TrainedOn string    `json:"trained_on,omitempty"` // the model that adapter_config.json names, which workers check
	Overruled string    `json:"overruled,omitempty"`  // that model instead, if the operator named the base model
	Created   time.Time `json:"created"`
	Files     []File    `json:"files"` // the manifest, sorted by name
}

// File is one entry of a version's manifest.
type File struct {
	Name   string `json:"name"`
	Size   int64  `json:"size"`
	Digest string `json:"digest"` // BLAKE3, in hex
}

const digestDigits = 64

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
func invalid(format string, args ...any) *apierror.Error {
	return apierror.New(apierror.BadInput, "invalid_adapter", format, args...)
}

// unreadable blames the source, unless err already says who is at fault.
func unreadable(uri string, err error) *apierror.Error {
	if refusal, ok := errors.AsType[*apierror.Error](err); ok {
		return refusal
	}
	return apierror.New(apierror.UpstreamFailed, "adapter_source_failed", "cannot read %s: %v", uri, err)
}
