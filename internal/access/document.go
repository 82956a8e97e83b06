package access

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// The files are read node by node, so that every error has a line, and none quotes a value that may be a key.

const formatVersion = "1"

// entries returns the items of the one list that a file holds, under the given key.
func entries(data []byte, key string) ([]*yaml.Node, error) {
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	var document yaml.Node
	if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
		return nil, fmt.Errorf(`the file is empty; to admit nobody, write "%s: []"`, key)
	} else if err != nil {
		return nil, err
	}
	for {
		var extra yaml.Node
		if err := decoder.Decode(&extra); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		if !isNull(extra.Content[0]) {
			return nil, at(&extra, "a second YAML document starts here; the file must hold one")
		}
	}
	top, err := fields(document.Content[0], "version", key)
	if err != nil {
		return nil, err
	}
	if version := top["version"]; version != nil && version.Value != formatVersion {
		return nil, at(version, "this kvrouter reads only version %s of the format", formatVersion)
	}
	if top[key] == nil {
		return nil, fmt.Errorf("%q is missing", key)
	}
	return items(top[key], key)
}

// fields returns a mapping's values by key, and refuses a key that is unknown or repeated.
func fields(node *yaml.Node, valid ...string) (map[string]*yaml.Node, error) {
	if node.Kind != yaml.MappingNode {
		return nil, at(node, "expected a mapping with the keys %s", strings.Join(valid, ", "))
	}
	values := make(map[string]*yaml.Node, len(valid))
	for pair := range slices.Chunk(node.Content, 2) {
		if _, err := oneOf(pair[0], "key", valid); err != nil {
			return nil, err
		}
		if values[pair[0].Value] != nil {
			return nil, at(pair[0], "%q is given twice", pair[0].Value)
		}
		values[pair[0].Value] = resolved(pair[1])
	}
	return values, nil
}

// items returns a list's items. One bare value counts as a list of one, and an absent list as empty. A key with
// nothing after it is refused, because it could mean either all or none.
func items(node *yaml.Node, key string) ([]*yaml.Node, error) {
	switch {
	case node == nil:
		return nil, nil
	case isNull(node):
		return nil, at(node, `%q has no value; for an empty list, write "%s: []"`, key, key)
	case node.Kind == yaml.ScalarNode:
		return []*yaml.Node{node}, nil
	case node.Kind != yaml.SequenceNode:
		return nil, at(node, `%q must be a list, with "- " before each item`, key)
	}
	list := make([]*yaml.Node, len(node.Content))
	for i, item := range node.Content {
		list[i] = resolved(item)
	}
	return list, nil
}

// text returns a value as it is written, so that the names 007 and no stay names.
func text(node *yaml.Node, what string) (string, error) {
	if node.Kind != yaml.ScalarNode || isNull(node) || strings.TrimSpace(node.Value) == "" {
		return "", at(node, "%s must be text, and not empty", what)
	}
	return strings.TrimSpace(node.Value), nil
}

// oneOf returns the place of a word among the valid ones.
func oneOf(node *yaml.Node, what string, valid []string) (int, error) {
	if i := slices.Index(valid, node.Value); i >= 0 {
		return i, nil
	}
	const longestTypo = 28 // a generated key is longer
	if len(node.Value) > longestTypo || node.Kind != yaml.ScalarNode {
		return 0, at(node, "unknown %s; the valid ones are %s", what, strings.Join(valid, ", "))
	}
	word := strings.ToLower(node.Value)
	nearest := slices.MinFunc(valid, func(a, b string) int { return editDistance(word, a) - editDistance(word, b) })
	return 0, at(node, "unknown %s %s; did you mean %q? The valid ones are %s",
		what, strconv.Quote(node.Value), nearest, strings.Join(valid, ", "))
}

// addKeys puts the hashes of an entry's "keys" list on the ring. A key has one holder.
func addKeys[T any](ring keyring[T], list *yaml.Node, holder T) error {
	hashes, err := items(list, "keys")
	if err != nil {
		return err
	}
	for _, hash := range hashes {
		sum, err := parseHash(hash.Value)
		if err != nil {
			return at(hash, "%v", err)
		}
		if _, taken := ring.findHash(sum); taken {
			return at(hash, "this key is listed twice")
		}
		ring.add(sum, holder)
	}
	return nil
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

func isNull(node *yaml.Node) bool { return node.ShortTag() == "!!null" }

func at(node *yaml.Node, format string, args ...any) error {
	return fmt.Errorf("line %d: %s", node.Line, fmt.Sprintf(format, args...))
}
