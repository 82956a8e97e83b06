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
	file, err := watch("secret file", log, parseSecret, path)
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

func parseSecret(contents [][]byte) (*string, error) {
	value := strings.TrimSpace(string(contents[0]))
	if value == "" {
		return nil, errors.New("the file is empty")
	}
	if strings.ContainsFunc(value, unicode.IsControl) {
		return nil, errors.New("the file must hold the secret alone, on one line of UTF-8 text")
	}
	return &value, nil
}
