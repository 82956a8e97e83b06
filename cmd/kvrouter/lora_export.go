package main

import (
	"context"
	"errors"
	"os"

	"go.yaml.in/yaml/v3"
)

type loraExportCommand struct{}

// Run prints the current version of every adapter.
func (loraExportCommand) Run(ctx context.Context, parent *loraCommand) error {
	list, err := parent.list(ctx)
	if err != nil {
		return err
	}
	file := adapterFile{Format: adapterFileFormat, Adapters: []adapterEntry{}}
	for _, adapter := range list.Loras {
		entry := adapterEntry{Name: adapter.LoraName, URI: adapter.Source.GetUri(), BaseModel: adapter.BaseModel}
		if adapter.MinWorkers > 0 {
			entry.MinWorkers = new(int(adapter.MinWorkers))
		}
		file.Adapters = append(file.Adapters, entry)
	}
	if parent.Flags.JSON {
		return printIndented(file)
	}
	encoder := yaml.NewEncoder(os.Stdout)
	encoder.SetIndent(2)
	return errors.Join(encoder.Encode(file), encoder.Close())
}
