package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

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
	Name       string `yaml:"name" json:"name"`
	URI        string `yaml:"uri" json:"uri"`
	BaseModel  string `yaml:"base_model,omitempty" json:"base_model,omitempty"`
	MinWorkers *int   `yaml:"min_workers,omitempty" json:"min_workers,omitempty"` // nil leaves it as it is
}

// readAdapterFile checks the whole file, so that a slip in its last line changes
// nothing. Relative folders are taken from dir.
func readAdapterFile(from io.Reader, dir string) ([]adapterEntry, error) {
	data, err := readAtMost(from, maxAdapterFileBytes)
	if err != nil {
		return nil, err
	}
	if warning := yamlfile.Warning(data); warning != "" {
		fmt.Fprintln(os.Stderr, warning)
	}
	var file struct {
		Format   yamlfile.Format1 `yaml:"format"`
		Adapters []struct {
			Position     yamlfile.Position `yaml:",inline"`
			adapterEntry `yaml:",inline"`
		} `yaml:"adapters"`
	}
	if err := yamlfile.Unmarshal(data, &file); err != nil {
		return nil, err
	}
	if file.Adapters == nil { // with --prune, a file that was cut short must not read as "none"
		return nil, errors.New("it has no list of adapters; write adapters: [{name: NAME, uri: URI}]")
	}
	entries, lines := make([]adapterEntry, len(file.Adapters)), map[string]int{}
	for i, item := range file.Adapters {
		if item.Name == "" || item.URI == "" {
			return nil, item.Position.Errorf("", "an adapter needs a name and a uri")
		}
		if err := lora.CheckName(item.Name); err != nil {
			return nil, item.Position.Errorf("name", "%v", err)
		}
		if item.MinWorkers != nil {
			if err := lora.CheckMinWorkers(*item.MinWorkers); err != nil {
				return nil, item.Position.Errorf("min_workers", "%v", err)
			}
		}
		if first, repeated := lines[item.Name]; repeated {
			return nil, item.Position.Errorf("name", "%q is also named on line %d; keep one", item.Name, first)
		}
		if item.URI, err = adapterURI(item.URI, dir); err != nil {
			return nil, err
		}
		entries[i], lines[item.Name] = item.adapterEntry, item.Position.Line()
	}
	return entries, nil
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
