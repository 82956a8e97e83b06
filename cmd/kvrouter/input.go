package main

import (
	"fmt"
	"io"

	"go.uber.org/zap"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/kvrouter/kvrouter/internal/access"
)

// asUTF8 drops a byte order mark, and converts the UTF-16 that PowerShell writes.
func asUTF8(text io.Reader) io.Reader {
	return transform.NewReader(text, unicode.BOMOverride(transform.Nop))
}

// readAtMost refuses a longer input, so that it is never taken cut short.
func readAtMost(from io.Reader, limit int) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(from, int64(limit)+1))
	if len(data) > limit {
		return nil, fmt.Errorf("it is over %d MiB", limit>>20)
	}
	return data, err
}

// readSecret returns what the file that a flag names holds, or "" if it names none.
func readSecret(flag, path string) (string, error) {
	secret, err := access.LoadSecret(path, zap.NewNop())
	if err != nil {
		return "", fmt.Errorf("--%s: %w", flag, err)
	}
	return secret.Value(), nil
}
