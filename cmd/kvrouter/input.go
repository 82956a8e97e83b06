package main

import (
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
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

const maxKeyBytes = 1 << 20

// readAPIKey reads --api-key-file once, so it may be a pipe. With no path, there is no key.
func readAPIKey(path string) (string, error) {
	if path == "" {
		return "", nil
	}
	file, err := os.Open(path)
	if err != nil {
		return "", fmt.Errorf("--api-key-file: %w", err)
	}
	defer file.Close()
	key, err := readAtMost(asUTF8(file), maxKeyBytes)
	if err != nil {
		return "", fmt.Errorf("--api-key-file %s: %w", path, err)
	}
	return strings.TrimSpace(string(key)), nil
}
