package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/alecthomas/kong"
	"go.uber.org/zap"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/app"
	"github.com/kvrouter/kvrouter/internal/doctor"
)

type doctorCommand struct {
	IDs   []string   `arg:"" optional:"" name:"worker-id" help:"Only the workers with these ids. By default all."`
	Flags adminFlags `embed:""`

	// A router's own KVROUTER_WORKER must not turn a question to it into a second router.
	Worker        []string `group:"Without a running router" env:"-" sep:"none" placeholder:"SPEC" help:"A worker, as for serve; repeatable."`
	Model         string   `group:"Without a running router" placeholder:"NAME" help:"As for serve."`
	Tokenizer     string   `group:"Without a running router" placeholder:"DIR|HUB_ID" help:"As for serve. By default the one that the engine names."`
	ChatTemplate  string   `group:"Without a running router" placeholder:"FILE" help:"As for serve."`
	WorkerKeyFile string   `group:"Without a running router" placeholder:"FILE" help:"File with the API key that the engines demand."`
	WorkerCA      string   `group:"Without a running router" name:"worker-ca" placeholder:"FILE" help:"Certificate authority to trust for https workers."`
}

// Help is shown above the flags.
func (*doctorCommand) Help() string {
	return "It sends each worker up to four short prompts, twice each. With --worker it needs no router; " +
		"without, it has the router at --admin examine its workers. It exits with 1 if any worker fails."
}

// Run prints a verdict on each worker.
func (c *doctorCommand) Run(ctx context.Context, typed *kong.Context) error {
	if len(c.Worker) == 0 {
		warnOfStandaloneFlags(typed)
	}
	reply, err := c.examine(ctx)
	if err != nil {
		return err
	}
	if err := c.Flags.print(reply, func(t *table) { printDiagnoses(t, reply.Workers) }); err != nil || reply.Ok {
		return err
	}
	if len(reply.Workers) == 0 {
		return errors.New("the router has no workers; name one with serve --worker, --discover or workers add, or run kvrouter agent beside it")
	}
	failed := 0
	for _, w := range reply.Workers {
		if w.Verdict == doctor.Fail {
			failed++
		}
	}
	return fmt.Errorf("%d of %d workers failed", failed, len(reply.Workers))
}

// warnOfStandaloneFlags passes over variables, which in a router's container are meant for the router.
func warnOfStandaloneFlags(typed *kong.Context) {
	for _, word := range typed.Path {
		if flag := word.Flag; flag != nil && flag.Group != nil && flag.Group.Key == "Without a running router" {
			fmt.Fprintf(os.Stderr, "--%s has no effect without --worker, since the router at --admin uses its own settings\n", flag.Name)
		}
	}
}

func (c *doctorCommand) examine(ctx context.Context) (*pb.DiagnoseResponse, error) {
	if len(c.Worker) > 0 {
		return c.examineAlone(ctx)
	}
	for _, id := range c.IDs {
		if strings.Contains(id, "://") {
			return nil, fmt.Errorf("%s is no worker's id; to examine an engine by its URL, write --worker %[1]s", id)
		}
	}
	reply := &pb.DiagnoseResponse{}
	return reply, c.Flags.call(ctx, http.MethodPost, "/v1/router/doctor", &pb.DiagnoseRequest{WorkerIds: c.IDs}, reply)
}

// examineAlone runs a router of its own, so that what it tries is the code that would serve.
func (c *doctorCommand) examineAlone(ctx context.Context) (*pb.DiagnoseResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, c.Flags.Timeout)
	defer cancel()
	options, err := app.DefaultServeOptions()
	if err != nil {
		return nil, err
	}
	const anyPort = "127.0.0.1:0"
	options.Ports = app.Ports{HTTP: anyPort, Admin: anyPort, GRPC: anyPort}
	options.Worker, options.Model, options.Tokenizer, options.ChatTemplate = c.Worker, c.Model, c.Tokenizer, c.ChatTemplate
	options.WorkerKeyFile, options.WorkerCA = c.WorkerKeyFile, c.WorkerCA
	options.LoraGrace = c.Flags.Timeout + time.Hour // the engine's adapters are not ours to unload
	router, err := app.StartRouter(options, zap.NewNop())
	if err != nil {
		return nil, err
	}
	defer router.Close()
	reply, err := router.Doctor.Examine(ctx, c.IDs)
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return nil, fmt.Errorf("the workers did not answer every probe within --timeout %v; see the engines' logs, or allow longer", c.Flags.Timeout)
	case err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded):
		return nil, fmt.Errorf("the checks could not start within --timeout %v: %w", c.Flags.Timeout, err)
	case err != nil && ctx.Err() != nil:
		return nil, errors.New("interrupted")
	}
	return reply, err
}

func printDiagnoses(t *table, workers []*pb.Diagnosis) {
	for i, w := range workers {
		if i > 0 {
			t.line("")
		}
		t.line("%s: %s", w.Id, strings.ToUpper(w.Verdict))
		if len(w.Probes) > 0 {
			t.line("  %s at %s serves %s, with blocks of %d tokens; its mode is %s", w.Engine, w.Url, w.Model, w.BlockSize, w.Mode)
			t.row("  PROBE", "TOKENS", "EVENTS", "REUSE", "DETAIL")
		}
		for _, p := range w.Probes {
			t.row("  "+p.Name, p.Tokens, p.Events, p.Reuse, p.Detail)
		}
		for _, problem := range w.Problems {
			t.line("  Problem %s: %s", problem.Kind, problem.Cause)
			t.line("    Fix: %s", problem.Fix)
		}
		for _, warning := range w.Warnings {
			t.line("  Warning: %s", warning)
		}
	}
}
