package main

import (
	"cmp"
	"errors"
	"io"
	"path/filepath"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/yamlfile"
)

const (
	adapterFileFormat   = 1
	maxAdapterFileBytes = 16 << 20
)

// adapterFile is what "lora export" writes and "lora apply" reads.
type adapterFile struct {
	Format   int            `yaml:"format" json:"format"`
	Adapters []adapterEntry `yaml:"adapters" json:"adapters"`
}

type adapterEntry struct {
	Name      string `yaml:"name" json:"name"`
	URI       string `yaml:"uri" json:"uri"`
	BaseModel string `yaml:"base_model,omitempty" json:"base_model,omitempty"`
}

// readAdapterFile checks the whole file, so that a slip in its last line changes
// nothing. Relative folders are taken from dir.
func readAdapterFile(from io.Reader, dir string) ([]adapterEntry, error) {
	data, err := readAtMost(from, maxAdapterFileBytes)
	if err != nil {
		return nil, err
	}
	items, err := adapterItems(data)
	if err != nil {
		return nil, err
	}
	entries, lines := make([]adapterEntry, len(items)), map[string]int{}
	for i, item := range items {
		if entries[i], err = parseAdapterEntry(item, dir); err != nil {
			return nil, err
		}
		if first, repeated := lines[entries[i].Name]; repeated {
			return nil, yamlfile.At(item, "%q is also named on line %d; keep one", entries[i].Name, first)
		}
		lines[entries[i].Name] = item.Line
	}
	return entries, nil
}

func adapterItems(data []byte) ([]*yaml.Node, error) {
	// With --prune, a file that was cut short must not read as "none".
	noList := errors.New("it has no list of adapters; write adapters: [{name: NAME, uri: URI}]")
	root, err := yamlfile.Root(data)
	if err != nil || root == nil {
		return nil, cmp.Or(err, noList)
	}
	fields, err := yamlfile.Fields(root, "format", "adapters")
	if err != nil {
		return nil, err
	}
	if format := fields["format"]; format != nil && format.Value != strconv.Itoa(adapterFileFormat) {
		return nil, yamlfile.At(format, "the format is %.20q, and this kvrouter reads format %d", format.Value, adapterFileFormat)
	}
	if fields["adapters"] == nil {
		return nil, noList
	}
	return yamlfile.Items(fields["adapters"], "adapters")
}

func parseAdapterEntry(item *yaml.Node, dir string) (entry adapterEntry, err error) {
	fields, err := yamlfile.Fields(item, "name", "uri", "base_model")
	if err != nil {
		return entry, err
	}
	if fields["name"] == nil || fields["uri"] == nil {
		return entry, yamlfile.At(item, "an adapter needs a name and a uri")
	}
	if entry.Name, err = yamlfile.Text(fields["name"], "name"); err != nil {
		return entry, err
	}
	if err := lora.CheckName(entry.Name); err != nil {
		return entry, yamlfile.At(fields["name"], "%v", err)
	}
	if model := fields["base_model"]; model != nil && !yamlfile.IsNull(model) && (model.Kind != yaml.ScalarNode || model.Value != "") {
		if entry.BaseModel, err = yamlfile.Text(model, "base_model"); err != nil {
			return entry, err
		}
	}
	if entry.URI, err = yamlfile.Text(fields["uri"], "uri"); err != nil {
		return entry, err
	}
	entry.URI, err = adapterURI(entry.URI, dir)
	return entry, err
}

// adapterURI lets people write a folder for its URI.
func adapterURI(place, dir string) (string, error) {
	if strings.Contains(place, "://") {
		return place, nil
	}
	if !filepath.IsAbs(place) {
		place = filepath.Join(dir, place)
	}
	return lora.FileURI(place)
}
