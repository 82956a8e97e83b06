// Package demo shows the router at work on simulated workers, in one process.
package demo

import (
	"context"
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/kvrouter/kvrouter/internal/app"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/sim"
)

// Options are the flags of the demo.
type Options struct {
	app.Ports
	InsecureAdmin bool `help:"Allow --admin and --grpc off loopback, as in a container."`
	Exit          bool `help:"Stop at the end, instead of serving on."`
}

// Run sends the same conversations through round-robin and through the default policy, and prints what it measured.
// It then kills a worker in mid-stream. Without Exit, it goes on serving until ctx ends.
func Run(ctx context.Context, out io.Writer, options Options) error {
	if err := run(ctx, out, options); ctx.Err() == nil {
		return err
	}
	return nil
}

func run(ctx context.Context, out io.Writer, options Options) error {
	// The fleet that stays starts first, so that a taken port is reported at once.
	var routed fleet
	defer routed.close()
	if err := routed.start(ctx, scheduler.PolicyCost, options); err != nil {
		return err
	}
	fmt.Fprintf(out, "%d simulated workers, each timed like an 8B model on an H100.\n\n", workers)
	fmt.Fprintf(out, "1. Requests go where their prompt is cached. The same %d conversations of %d turns, under two policies:\n\n", conversations, turns)
	baseline, err := measureRoundRobin(ctx)
	if err != nil {
		return err
	}
	result, err := converse(ctx, routed.client)
	if err != nil {
		return err
	}
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "   policy\tcache hit rate\ttime to first token: mean\tp90")
	baseline.print(table, "   round-robin")
	result.print(table, "   kvrouter (cost)")
	if err := table.Flush(); err != nil {
		return err
	}
	fmt.Fprint(out, "\n2. A worker dies in mid-stream, and the answer goes on. The simulated model writes nonsense:\n\n")
	requestID, err := killInMidStream(ctx, out, &routed)
	if err != nil || options.Exit {
		return err
	}
	printInvitation(out, routed.router.Ports, requestID)
	select {
	case err = <-routed.router.Failed():
	case <-ctx.Done():
	}
	return err
}

var onFreePorts = Options{Ports: app.Ports{HTTP: "127.0.0.1:0", Admin: "127.0.0.1:0", GRPC: "127.0.0.1:0"}}

func measureRoundRobin(ctx context.Context) (measurement, error) {
	var f fleet
	defer f.close()
	if err := f.start(ctx, scheduler.PolicyRoundRobin, onFreePorts); err != nil {
		return measurement{}, err
	}
	return converse(ctx, f.client)
}

func printInvitation(out io.Writer, ports app.Ports, resumedID string) {
	fmt.Fprintf(out, `
The router is still serving, and the killed worker has been restarted.
Send this twice, and watch x-kvrouter-cached-tokens:

  curl -i http://%s/v1/chat/completions -H 'content-type: application/json' -d '{"model":"%s","messages":[{"role":"user","content":"Tell me why the second copy of this request goes to the same worker as the first, and why it starts so much sooner."}]}'

Status page:        http://%s/
The resumed stream: http://%[3]s/#%s
Press Ctrl-C to stop.
`, ports.HTTP, sim.DefaultModel, ports.Admin, resumedID)
}
