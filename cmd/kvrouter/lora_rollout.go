package main

import (
	"context"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
)

// adapterReply is any answer that describes an adapter.
type adapterReply interface {
	proto.Message
	GetLora() *pb.Lora
}

// order posts to one of an adapter's routes, and prints what the adapter is then.
func (c *loraCommand) order(ctx context.Context, name, verb string, request proto.Message, reply adapterReply) error {
	if err := c.callAbout(ctx, http.MethodPost, name, "/"+verb, request, reply); err != nil {
		return err
	}
	return c.Flags.print(reply, announceVersion(reply.GetLora()))
}

// percent is a number that may be typed with its sign.
type percent float64

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *percent) UnmarshalText(text []byte) error {
	number, err := strconv.ParseFloat(strings.TrimSuffix(string(text), "%"), 64)
	if err != nil {
		return fmt.Errorf("%q is not a percentage; write a number from 0 to 100", text)
	}
	*p = percent(number)
	return nil
}

type loraCanaryCommand struct {
	Name    string  `arg:"" help:"The adapter's name."`
	Percent percent `arg:"" help:"The share of new conversations, from 0 to 100."`
}

// Run changes the canary's share.
func (c *loraCanaryCommand) Run(ctx context.Context, parent *loraCommand) error {
	return parent.order(ctx, c.Name, "canary", &pb.SetLoraCanaryRequest{CanaryPercent: new(float64(c.Percent))}, &pb.SetLoraCanaryResponse{})
}

type loraPromoteCommand struct {
	Name string `arg:"" help:"The adapter's name."`
}

// Run makes the canary current.
func (c *loraPromoteCommand) Run(ctx context.Context, parent *loraCommand) error {
	return parent.order(ctx, c.Name, "promote", &pb.PromoteLoraRequest{}, &pb.PromoteLoraResponse{})
}

type loraAbortCommand struct {
	Name string `arg:"" help:"The adapter's name."`
}

// Run ends the canary.
func (c *loraAbortCommand) Run(ctx context.Context, parent *loraCommand) error {
	return parent.order(ctx, c.Name, "abort", &pb.AbortLoraRequest{}, &pb.AbortLoraResponse{})
}

type loraKeepCommand struct {
	Name    string `arg:"" help:"The adapter's name."`
	Workers uint32 `arg:"" help:"How many workers; 0 loads it on demand alone."`
}

// Run sets how many workers keep the adapter.
func (c *loraKeepCommand) Run(ctx context.Context, parent *loraCommand) error {
	return parent.order(ctx, c.Name, "keep", &pb.KeepLoraRequest{MinWorkers: c.Workers}, &pb.KeepLoraResponse{})
}

type loraPruneCommand struct{}

// Run removes the adapters whose files are gone.
func (loraPruneCommand) Run(ctx context.Context, parent *loraCommand) error {
	var reply pb.PruneLorasResponse
	if err := parent.Flags.call(ctx, http.MethodPost, "/v1/router/prune-loras", &pb.PruneLorasRequest{}, &reply); err != nil {
		return err
	}
	return parent.Flags.print(&reply, func(t *table) {
		if len(reply.Removed) == 0 {
			t.line("Nothing was removed.")
		}
		for _, name := range reply.Removed {
			t.line("%s is removed.", name)
		}
	})
}

var totalsHeadings = []any{"REQUESTS", "ERRORS", "MEAN FIRST TOKEN", "MEAN DURATION"}

func totalsRow(t *table, totals *pb.SideTotals, cells ...any) {
	mean := func(seconds, count float64) string {
		if count == 0 {
			return "-"
		}
		return time.Duration(seconds / count * float64(time.Second)).Round(time.Millisecond).String()
	}
	requests, failed := totals.GetRequests(), totals.GetErrors()
	t.row(append(cells, int64(requests), fmt.Sprintf("%.0f (%.1f%%)", failed, 100*failed/max(requests, 1)),
		mean(totals.GetFirstTokenSecondsSum(), totals.GetFirstTokens()), mean(totals.GetDurationSecondsSum(), requests-failed))...)
}

func listRollouts(t *table, adapters []*pb.Lora) {
	for _, adapter := range adapters {
		if canary := adapter.Canary; canary != nil {
			t.line("")
			t.line("%s has a canary from %s:", adapter.LoraName, canary.Version.GetSource().GetUri())
			t.row(append([]any{"SIDE", "VERSION", "SHARE"}, totalsHeadings...)...)
			totalsRow(t, canary.CurrentTotals, "current", shortDigest(adapter.Digest), fmt.Sprintf("%.4g%%", 100-canary.Percent))
			totalsRow(t, canary.CanaryTotals, "canary", shortDigest(canary.Version.GetDigest()), fmt.Sprintf("%.4g%%", canary.Percent))
		}
		if problem := adapter.Problem; problem != nil {
			printProblem(t, adapter.LoraName, problem)
		}
	}
}
