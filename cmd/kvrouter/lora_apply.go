package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sync/errgroup"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
)

const concurrentAdds = 4

type loraApplyCommand struct {
	File  string `short:"f" required:"" placeholder:"FILE" help:"YAML or JSON, as export prints it; - is standard input."`
	Prune bool   `help:"Also remove the adapters that the file does not name, if all of its own succeed."`
}

// applied is what became of one adapter.
type applied struct {
	Name   string `json:"name"`
	Result string `json:"result"` // added, updated, unchanged, removed or failed
	Digest string `json:"digest"`
	Error  string `json:"error"`
}

func (a applied) failed() bool { return a.Error != "" }

// Run goes on past an adapter that fails, and fails at the end.
func (c *loraApplyCommand) Run(ctx context.Context, parent *loraCommand) error {
	entries, err := c.read()
	if err != nil {
		return fmt.Errorf("%s: %w", c.File, err)
	}
	list, err := parent.list(ctx)
	if err != nil {
		return err
	}
	before := map[string]*pb.Lora{}
	for _, adapter := range list.Loras {
		before[adapter.LoraName] = adapter
	}
	results := make([]applied, len(entries))
	var adds errgroup.Group
	adds.SetLimit(concurrentAdds)
	for i, entry := range entries {
		old := before[entry.Name]
		delete(before, entry.Name)
		adds.Go(func() error {
			results[i] = applyEntry(ctx, parent, entry, old)
			return nil
		})
	}
	if adds.Wait() == nil && c.Prune && !slices.ContainsFunc(results, applied.failed) {
		results = append(results, prune(ctx, parent, before)...)
	}
	if err := printApplied(&parent.Flags, results); err != nil {
		return err
	}
	if slices.ContainsFunc(results, applied.failed) {
		return errors.New("not every adapter was applied; those that failed are as they were")
	}
	return nil
}

func (c *loraApplyCommand) read() ([]adapterEntry, error) {
	if c.File == "-" {
		return readAdapterFile(os.Stdin, ".")
	}
	file, err := os.Open(c.File)
	if err != nil {
		return nil, errors.Unwrap(err) // the caller names the file
	}
	defer file.Close()
	return readAdapterFile(file, filepath.Dir(c.File))
}

func applyEntry(ctx context.Context, admin *loraCommand, entry adapterEntry, old *pb.Lora) applied {
	reply, err := admin.add(ctx, entry, nil)
	now := reply.GetLora()
	result := applied{Name: entry.Name, Result: "updated", Digest: now.GetDigest()}
	switch {
	case err != nil:
		result.Result, result.Error = "failed", err.Error()
	case old == nil:
		result.Result = "added"
	case old.MinWorkers == now.GetMinWorkers() &&
		old.Digest == now.GetDigest() && old.BaseModel == now.GetBaseModel() && old.Source.GetUri() == now.GetSource().GetUri():
		result.Result = "unchanged"
	}
	return result
}

func prune(ctx context.Context, admin *loraCommand, unnamed map[string]*pb.Lora) (results []applied) {
	for _, name := range slices.Sorted(maps.Keys(unnamed)) {
		result := applied{Name: name, Result: "removed", Digest: unnamed[name].Digest}
		if _, err := admin.remove(ctx, name); err != nil && !isNotFound(err) {
			result.Result, result.Error = "failed", err.Error()
		}
		results = append(results, result)
	}
	return results
}

func printApplied(flags *adminFlags, results []applied) error {
	if flags.JSON {
		return printIndented(map[string][]applied{"adapters": results})
	}
	return flags.print(nil, func(t *table) {
		t.row("NAME", "RESULT", "VERSION OR ERROR")
		for _, result := range results {
			if result.failed() {
				t.row(result.Name, result.Result, result.Error)
			} else {
				t.row(result.Name, result.Result, shortDigest(result.Digest))
			}
		}
	})
}
