package main

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/lora"
)

type loraCommand struct {
	Flags    adminFlags          `embed:""`
	List     loraListCommand     `cmd:"" default:"1" help:"List the adapters, with their state on each worker."`
	Add      loraAddCommand      `cmd:"" help:"Register an adapter, or a new version of one. It can be called once this succeeds."`
	Canary   loraCanaryCommand   `cmd:"" help:"Change the share of an adapter's canary."`
	Promote  loraPromoteCommand  `cmd:"" help:"Make an adapter's canary its current version."`
	Abort    loraAbortCommand    `cmd:"" help:"End an adapter's canary, and keep its current version."`
	Keep     loraKeepCommand     `cmd:"" help:"Keep an adapter loaded on a number of workers."`
	Prune    loraPruneCommand    `cmd:"" help:"Remove the adapters that list shows as missing from their source."`
	Remove   loraRemoveCommand   `cmd:"" help:"Remove an adapter. Requests in flight finish."`
	History  loraHistoryCommand  `cmd:"" help:"List an adapter's versions, newest first."`
	Rollback loraRollbackCommand `cmd:"" help:"Make an earlier version current, or bring back a removed adapter."`
	Apply    loraApplyCommand    `cmd:"" help:"Register every adapter in a file."`
	Export   loraExportCommand   `cmd:"" help:"Print the adapters as a file for apply."`
	Backup   loraBackupCommand   `cmd:"" help:"Print the whole registry, with every history, as a file for restore."`
	Restore  loraRestoreCommand  `cmd:"" help:"Put every name in a backup back as it was."`
}

const lorasPath = "/v1/loras"

func (c *loraCommand) list(ctx context.Context) (*pb.ListLorasResponse, error) {
	reply := &pb.ListLorasResponse{}
	return reply, c.Flags.call(ctx, http.MethodGet, lorasPath, nil, reply)
}

func (c *loraCommand) add(ctx context.Context, entry adapterEntry, canaryPercent *float64) (*pb.AddLoraResponse, error) {
	request := &pb.AddLoraRequest{
		LoraName: entry.Name, Source: &pb.LoraSource{Uri: entry.URI}, BaseModel: entry.BaseModel,
		CanaryPercent: canaryPercent,
	}
	if entry.MinWorkers != nil {
		if err := lora.CheckMinWorkers(*entry.MinWorkers); err != nil {
			return nil, err
		}
		request.MinWorkers = new(uint32(*entry.MinWorkers))
	}
	reply := &pb.AddLoraResponse{}
	return reply, c.Flags.call(ctx, http.MethodPost, lorasPath, request, reply)
}

// callAbout makes a call about one adapter. route is what follows its name in the path.
func (c *loraCommand) callAbout(ctx context.Context, method, name, route string, in, reply proto.Message) error {
	if err := lora.CheckName(name); err != nil {
		return err
	}
	return c.Flags.call(ctx, method, lorasPath+"/"+url.PathEscape(name)+route, in, reply)
}

func (c *loraCommand) remove(ctx context.Context, name string) (*pb.RemoveLoraResponse, error) {
	reply := &pb.RemoveLoraResponse{}
	return reply, c.callAbout(ctx, http.MethodDelete, name, "", nil, reply)
}

type loraListCommand struct{}

// Run prints every adapter.
func (loraListCommand) Run(ctx context.Context, parent *loraCommand) error {
	reply, err := parent.list(ctx)
	if err != nil {
		return err
	}
	return parent.Flags.print(reply, func(t *table) {
		if len(reply.Loras) == 0 {
			t.line("No adapter is registered. Add one with kvrouter lora add NAME URI.")
			return
		}
		t.row("NAME", "VERSION", "BASE MODEL", "WORKERS", "SOURCE")
		for _, adapter := range reply.Loras {
			t.row(adapter.LoraName, shortDigest(adapter.Digest), adapter.BaseModel, describePlacements(adapter), adapter.Source.GetUri())
		}
		listRollouts(t, reply.Loras)
		listLoadErrors(t, reply.Loras)
	})
}

func shortDigest(digest string) string { return digest[:min(len(digest), 12)] }

func describePlacements(adapter *pb.Lora) string {
	var kept string
	if adapter.MinWorkers > 0 {
		kept = fmt.Sprintf("; kept on %d", adapter.MinWorkers)
	}
	if len(adapter.Workers) == 0 {
		return "none" + kept
	}
	texts := make([]string, len(adapter.Workers))
	for i, placement := range adapter.Workers {
		texts[i] = placement.WorkerId + " " + placement.State
		if placement.Digest != adapter.Digest {
			texts[i] += " (" + shortDigest(placement.Digest) + ")"
		}
	}
	return strings.Join(texts, ", ") + kept
}

func listLoadErrors(t *table, adapters []*pb.Lora) {
	for _, adapter := range adapters {
		for _, placement := range adapter.Workers {
			if placement.Error != "" {
				t.line("")
				t.line("%s %s on %s: %s", adapter.LoraName, shortDigest(placement.Digest), placement.WorkerId, placement.Error)
			}
		}
	}
}

func announceVersion(adapter *pb.Lora) func(*table) {
	return func(t *table) {
		t.line("%s is at version %s, on the base model %s.", adapter.GetLoraName(), shortDigest(adapter.GetDigest()), adapter.GetBaseModel())
		if canary := adapter.GetCanary(); canary != nil {
			t.line("Its canary, version %s, gets %g%% of new conversations.", shortDigest(canary.Version.GetDigest()), canary.Percent)
		}
		if workers := adapter.GetMinWorkers(); workers > 0 {
			t.line("It is kept loaded on %d of the workers.", workers)
		}
	}
}

type loraAddCommand struct {
	Name       string   `arg:"" help:"What requests will give as their model."`
	URI        string   `arg:"" name:"uri" help:"s3://BUCKET/PREFIX, hf://OWNER/REPO, or a folder that the router and agents can read."`
	BaseModel  string   `placeholder:"NAME" help:"The model to serve it on. By default its adapter_config.json decides."`
	Canary     *percent `placeholder:"PERCENT" help:"Give it this share of the conversations, and leave the current version as it is."`
	MinWorkers *int     `placeholder:"N" help:"Keep the adapter loaded on this many workers."`
}

// Run registers the adapter.
func (c *loraAddCommand) Run(ctx context.Context, parent *loraCommand) error {
	if c.URI == "" {
		return fmt.Errorf("the URI of %q is empty", c.Name)
	}
	uri, err := adapterURI(c.URI, ".")
	if err != nil {
		return err
	}
	reply, err := parent.add(ctx, adapterEntry{Name: c.Name, URI: uri, BaseModel: c.BaseModel, MinWorkers: c.MinWorkers}, (*float64)(c.Canary))
	if err != nil {
		return err
	}
	return parent.Flags.print(reply, announceVersion(reply.Lora))
}

type loraRemoveCommand struct {
	Name string `arg:"" help:"The adapter's name."`
}

// Run removes the adapter.
func (c *loraRemoveCommand) Run(ctx context.Context, parent *loraCommand) error {
	reply, err := parent.remove(ctx, c.Name)
	if err != nil {
		return err
	}
	return parent.Flags.print(reply, func(t *table) { t.line("%s is removed. To undo that: kvrouter lora rollback %[1]s", c.Name) })
}

type loraHistoryCommand struct {
	Name string `arg:"" help:"The adapter's name."`
}

// Run prints the adapter's versions.
func (c *loraHistoryCommand) Run(ctx context.Context, parent *loraCommand) error {
	var reply pb.GetLoraHistoryResponse
	if err := parent.callAbout(ctx, http.MethodGet, c.Name, "/history", nil, &reply); err != nil {
		return err
	}
	return parent.Flags.print(&reply, func(t *table) {
		t.row("VERSION", "STATE", "CREATED", "WORKERS", "SOURCE")
		state := "current"
		if reply.Removed {
			state = "removed"
		}
		for _, version := range reply.Versions {
			t.row(shortDigest(version.Digest), state, version.CreatedAt.AsTime().Format(time.RFC3339), describePlacements(version), version.Source.GetUri())
			state = "earlier"
		}
		listLoadErrors(t, reply.Versions)
	})
}

type loraRollbackCommand struct {
	Name    string `arg:"" help:"The adapter's name."`
	Version string `arg:"" optional:"" help:"The start of a digest in its history. By default the last version that is not current."`
}

// Run rolls the adapter back.
func (c *loraRollbackCommand) Run(ctx context.Context, parent *loraCommand) error {
	return parent.order(ctx, c.Name, "rollback", &pb.RollbackLoraRequest{Digest: strings.ToLower(c.Version)}, &pb.RollbackLoraResponse{})
}
