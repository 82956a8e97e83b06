package lora

import (
	"strings"
	"unicode"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

const (
	maxNameBytes = 200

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

// CheckName refuses what cannot be an adapter's public name. A name is made of
// parts between slashes, so that it can also be a path under a resolver's prefix.
func CheckName(name string) error {
	if name == "" || len(name) > maxNameBytes {
		return apierror.Invalid("lora_name", "an adapter's name must be 1 to %d bytes long", maxNameBytes)
	}
	for _, r := range name {
		if !unicode.In(r, unicode.Letter, unicode.Mark, unicode.Digit) && !strings.ContainsRune("._-:@+=/", r) {
			return apierror.Invalid("lora_name", "adapter name %q holds %q; use letters, digits and . _ - : @ + = /", name, r)
		}
	}
	for part := range strings.SplitSeq(name, "/") {
		if part == "" || part[0] == '.' {
			return apierror.Invalid("lora_name", "adapter name %q has a part that is empty or starts with a dot", name)
		}
	}
	if IsEngineName(name) {
		return apierror.Invalid("lora_name", "adapter name %q ends like the names that engines are given; drop the %s ending", name, engineMark)
	}
	return nil
}
