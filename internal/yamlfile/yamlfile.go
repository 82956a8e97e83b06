// Package yamlfile decodes the YAML files that users write. Errors name the line, and for an unknown key the
// nearest valid one. They quote no value that may be a secret. Everything here is pure.
package yamlfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"go.yaml.in/yaml/v3"
)

// Root returns the top node of a file's one document, or nil if the file is empty.
func Root(data []byte) (*yaml.Node, error) {
	var root *yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, withLikelyCause(err, data)
		case IsNull(document.Content[0]):
		case root != nil:
			return nil, At(&document, "a second YAML document starts here; the file must hold one")
		default:
			root = document.Content[0]
		}
	}
}

// Fields returns a mapping's values by key, and refuses a key that is unknown or repeated.
// A key may be written with underscores for its dashes.
func Fields(node *yaml.Node, valid ...string) (map[string]*yaml.Node, error) {
	if node.Kind != yaml.MappingNode {
		return nil, At(node, "expected a mapping with the keys %s", strings.Join(valid, ", "))
	}
	values := make(map[string]*yaml.Node, len(valid))
	for pair := range slices.Chunk(node.Content, 2) {
		key := strings.ReplaceAll(pair[0].Value, "_", "-")
		if !slices.Contains(valid, key) {
			key = pair[0].Value
		}
		if _, err := OneOf(key, "key", valid); err != nil {
			return nil, At(pair[0], "%v", err)
		}
		if values[key] != nil {
			return nil, At(pair[0], "%q is given twice", key)
		}
		values[key] = resolved(pair[1])
	}
	return values, nil
}

// OneOf returns the index of a word among the valid ones.
func OneOf(word, what string, valid []string) (int, error) {
	if i := slices.Index(valid, word); i >= 0 {
		return i, nil
	}
	const longestTypo = 28 // a generated key is longer
	if len(word) > longestTypo || word == "" {
		return 0, fmt.Errorf("unknown %s; the valid ones are %s", what, strings.Join(valid, ", "))
	}
	distance := func(to string) int { return levenshtein.ComputeDistance(strings.ToLower(word), to) }
	nearest := slices.MinFunc(valid, func(a, b string) int { return distance(a) - distance(b) })
	if len(valid) > 12 {
		return 0, fmt.Errorf("unknown %s %q; did you mean %q?", what, word, nearest)
	}
	return 0, fmt.Errorf("unknown %s %q; did you mean %q? The valid ones are %s", what, word, nearest, strings.Join(valid, ", "))
}

func resolved(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// IsNull reports whether a node has no value.
func IsNull(node *yaml.Node) bool { return node.ShortTag() == "!!null" }

// At returns an error that names a node's line.
func At(node *yaml.Node, format string, args ...any) error {
	return fmt.Errorf("line %d: %s", node.Line, fmt.Sprintf(format, args...))
}
