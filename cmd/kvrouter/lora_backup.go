package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/state"
)

const (
	registryPath   = "/v1/router/registry"
	recordsPerCall = 50
)

type loraBackupCommand struct{}

// Run prints every record of the registry.
func (loraBackupCommand) Run(ctx context.Context, parent *loraCommand) error {
	reply := &pb.BackUpRegistryResponse{}
	if err := parent.Flags.call(ctx, http.MethodGet, registryPath, nil, reply); err != nil {
		return err
	}
	records := make([]json.RawMessage, len(reply.Records))
	for i, record := range reply.Records {
		records[i] = json.RawMessage(record)
	}
	backup, err := state.Seal(records)
	if err != nil {
		return err
	}
	_, err = os.Stdout.Write(backup)
	return err
}

type loraRestoreCommand struct {
	File *os.File `arg:"" help:"What kvrouter lora backup printed, or - for standard input."`
}

// Run puts back every name in a backup.
func (c *loraRestoreCommand) Run(ctx context.Context, parent *loraCommand) error {
	defer c.File.Close()
	var records []json.RawMessage
	backup, err := readAtMost(asUTF8(c.File), maxAdminReplyBytes)
	if err == nil {
		err = state.Unseal(backup, &records)
	}
	if err != nil {
		return fmt.Errorf("%s is not a whole backup, so nothing was restored: %w (a list from lora export goes to lora apply)", c.File.Name(), err)
	}
	all := &pb.RestoreRegistryResponse{}
	for sent, more := 0, true; more; sent += recordsPerCall {
		more = sent+recordsPerCall < len(records)
		request, reply := &pb.RestoreRegistryRequest{More: more}, &pb.RestoreRegistryResponse{}
		for _, record := range records[sent:min(len(records), sent+recordsPerCall)] {
			request.Records = append(request.Records, string(record))
		}
		if err := parent.Flags.call(ctx, http.MethodPost, registryPath, request, reply); err != nil {
			return fmt.Errorf("stopped after %d of %d names, and can be run again: %w", sent, len(records), err)
		}
		all.Changed = append(all.Changed, reply.Changed...)
	}
	return parent.Flags.print(all, func(t *table) {
		for _, name := range all.Changed {
			t.line("%s is restored.", name)
		}
		t.line("%d of the backup's %d names had to be changed.", len(all.Changed), len(records))
	})
}
