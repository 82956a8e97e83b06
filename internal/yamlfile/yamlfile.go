// Package yamlfile reads the YAML files that users write, node by node, so that every
// error has a line, an unknown key is named with the nearest valid one, and no error
// quotes a value that may be a secret. Everything here is pure.
package yamlfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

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

// withLikelyCause names what pasting and editors leave in a file, since the parser's own words do not.
func withLikelyCause(err error, data []byte) error {
	isUTF16 := bytes.HasPrefix(data, []byte("\xff\xfe")) || bytes.HasPrefix(data, []byte("\xfe\xff"))
	for number, line := range strings.Split(string(data), "\n") {
		cause := ""
		switch start := strings.TrimLeft(line, " "); {
		case !utf8.ValidString(line) && !isUTF16:
			cause = "is not UTF-8; save the file in that encoding"
		case strings.HasPrefix(start, "\t"):
			cause = "is indented with a tab; use spaces"
		case strings.HasPrefix(start, "```"):
			cause = "is a Markdown code fence; delete it"
		case strings.ContainsRune(line, '\u00a0'):
			cause = "has a no-break space; use a plain one"
		}
		if cause != "" {
			return fmt.Errorf("%w (line %d %s)", err, number+1, cause)
		}
	}
	return err
}

// Fields returns a mapping's values by key, and refuses a key that is unknown or repeated.
func Fields(node *yaml.Node, valid ...string) (map[string]*yaml.Node, error) {
	if node.Kind != yaml.MappingNode {
		return nil, At(node, "expected a mapping with the keys %s", strings.Join(valid, ", "))
	}
	values := make(map[string]*yaml.Node, len(valid))
	for pair := range slices.Chunk(node.Content, 2) {
		if _, err := OneOf(pair[0], "key", valid); err != nil {
			return nil, err
		}
		if values[pair[0].Value] != nil {
			return nil, At(pair[0], "%q is given twice", pair[0].Value)
		}
		values[pair[0].Value] = resolved(pair[1])
	}
	return values, nil
}

// Items returns a list's items. One bare value counts as a list of one, and an absent list as empty. A key with
// nothing after it is refused, because it could mean either all or none.
func Items(node *yaml.Node, key string) ([]*yaml.Node, error) {
	switch {
	case node == nil:
		return nil, nil
	case IsNull(node):
		return nil, At(node, `%q has no value; for an empty list, write "%s: []"`, key, key)
	case node.Kind == yaml.ScalarNode:
		return []*yaml.Node{node}, nil
	case node.Kind != yaml.SequenceNode:
		return nil, At(node, `%q must be a list, with "- " before each item`, key)
	}
	list := make([]*yaml.Node, len(node.Content))
	for i, item := range node.Content {
		list[i] = resolved(item)
	}
	return list, nil
}

// Text returns a value as it is written, so that the names 007 and no stay names.
func Text(node *yaml.Node, what string) (string, error) {
	if node.Kind != yaml.ScalarNode || IsNull(node) || strings.TrimSpace(node.Value) == "" {
		return "", At(node, "%s must be text, and not empty", what)
	}
	return strings.TrimSpace(node.Value), nil
}

// OneOf returns the place of a word among the valid ones.
func OneOf(node *yaml.Node, what string, valid []string) (int, error) {
	if i := slices.Index(valid, node.Value); i >= 0 {
		return i, nil
	}
	const longestTypo = 28 // a generated key is longer
	if len(node.Value) > longestTypo || node.Kind != yaml.ScalarNode {
		return 0, At(node, "unknown %s; the valid ones are %s", what, strings.Join(valid, ", "))
	}
	word := strings.ToLower(node.Value)
	nearest := slices.MinFunc(valid, func(a, b string) int { return editDistance(word, a) - editDistance(word, b) })
	if len(valid) > 12 {
		return 0, At(node, "unknown %s %s; did you mean %q?", what, strconv.Quote(node.Value), nearest)
	}
	return 0, At(node, "unknown %s %s; did you mean %q? The valid ones are %s",
		what, strconv.Quote(node.Value), nearest, strings.Join(valid, ", "))
}

func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			substitution := diagonal
			if a[i] != b[j] {
				substitution++
			}
			diagonal = row[j+1]
			row[j+1] = min(substitution, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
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
