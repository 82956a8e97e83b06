package main

import (
	"fmt"
	"io"
	"os"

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

const maxSecretBytes = 1 << 20

// readSecret reads a flag's file once, so it may be a pipe. With no path, there is no secret.
func readSecret(flag, path string) (string, error) {
	if path == "" {
		return "", nil
	}
	file, err := os.Open(path)
	if err != nil {
		return "", fmt.Errorf("%s: %w", flag, err)
	}
	defer file.Close()
	var secret string
	text, err := readAtMost(asUTF8(file), maxSecretBytes)
	if err == nil {
		secret, err = access.ParseSecret(text)
	}
	if err != nil {
		return "", fmt.Errorf("%s %s: %w", flag, path, err)
	}
	return secret, nil
}
