package access

import (
	"errors"
	"strings"
	"unicode"

	"go.uber.org/zap"
)

// Secret is a key that this process presents to others, such as the workers' API key.
type Secret struct {
	file *watched[string]
}

// LoadSecret reads a file that holds one line. It returns nil for an empty path.
func LoadSecret(path string, log *zap.Logger) (*Secret, error) {
	if path == "" {
		return nil, nil
	}
	file, err := watch("secret file", log, func(contents [][]byte) (*string, error) {
		value, err := ParseSecret(contents[0])
		return &value, err
	}, path)
	if err != nil {
		return nil, err
	}
	return &Secret{file}, nil
}

// Value returns the secret without the white space around it, or "" for nil.
func (s *Secret) Value() string {
	if s == nil {
		return ""
	}
	return *s.file.current()
}

// ErrEmptySecret says that a secret's file holds only white space.
var ErrEmptySecret = errors.New("the file is empty")

// ParseSecret returns the one line of a secret's file, without the white space around it.
func ParseSecret(text []byte) (string, error) {
	value := strings.TrimSpace(string(text))
	if value == "" {
		return "", ErrEmptySecret
	}
	if strings.ContainsFunc(value, unicode.IsControl) {
		return "", errors.New("the file must hold the secret alone, on one line of UTF-8 text")
	}
	return value, nil
}
