package access

import (
	"fmt"

	"go.yaml.in/yaml/v3"

	"github.com/kvrouter/kvrouter/internal/yamlfile"
)

const formatVersion = "1"

// entries returns the items of the one list that a file holds, under the given key.
func entries(data []byte, key string) ([]*yaml.Node, error) {
	root, err := yamlfile.Root(data)
	if err != nil {
		return nil, err
	}
	if root == nil {
		return nil, fmt.Errorf(`the file is empty; to admit nobody, write "%s: []"`, key)
	}
	top, err := yamlfile.Fields(root, "version", key)
	if err != nil {
		return nil, err
	}
	if version := top["version"]; version != nil && version.Value != formatVersion {
		return nil, yamlfile.At(version, "this kvrouter reads only version %s of the format", formatVersion)
	}
	if top[key] == nil {
		return nil, fmt.Errorf("%q is missing", key)
	}
	return yamlfile.Items(top[key], key)
}

// addKeys puts the hashes of an entry's "keys" list on the ring. A key has one holder.
func addKeys[T any](ring keyring[T], list *yaml.Node, holder T) error {
	hashes, err := yamlfile.Items(list, "keys")
	if err != nil {
		return err
	}
	for _, hash := range hashes {
		sum, err := parseHash(hash.Value)
		if err != nil {
			return yamlfile.At(hash, "%v", err)
		}
		if _, taken := ring.findHash(sum); taken {
			return yamlfile.At(hash, "this key is listed twice")
		}
		ring.add(sum, holder)
	}
	return nil
}
