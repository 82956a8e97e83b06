// Command kvrouter routes LLM requests to the worker whose KV cache already holds the prompt.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/alecthomas/kong"

	"github.com/kvrouter/kvrouter/internal/app"
)

type commands struct {
	Demo     demoCommand     `cmd:"" help:"Try it: a router, simulated workers and some traffic, with nothing to download."`
	Serve    serveCommand    `cmd:"" help:"Run a router."`
	Agent    agentCommand    `cmd:"" help:"Run beside one engine, and report its cache to the routers."`
	Workers  workersCommand  `cmd:"" help:"List, add, remove, drain and undrain a router's workers."`
	Query    queryCommand    `cmd:"" help:"Ask a router where a prompt would go, without sending it."`
	Lora     loraCommand     `cmd:"" help:"Add, list, canary, roll back and remove LoRA adapters."`
	Alias    aliasCommand    `cmd:"" help:"Share a model name among models by weight."`
	Explain  explainCommand  `cmd:"" help:"Say why a request missed the cache, or sum up recent misses by cause."`
	Doctor   doctorCommand   `cmd:"" help:"Check that cache-aware routing works on each worker, and name the flags that are missing."`
	Replay   replayCommand   `cmd:"" help:"Run a trace through the routing policies on simulated workers, or send it to a live endpoint."`
	Sim      simCommand      `cmd:"" help:"Run one simulated worker."`
	Tokenize tokenizeCommand `cmd:"" help:"Print the token ids of the OpenAI requests on standard input, one for each line."`
	Keygen   keygenCommand   `cmd:"" help:"Print a new key, and its hash for the tenants or tokens file."`
	Version  versionCommand  `cmd:"" help:"Print the version."`
}

// errTerminated is the cause of the context's end after SIGTERM, as opposed to Ctrl-C.
var errTerminated = errors.New("terminated")

func main() {
	command, err := app.Parse(&commands{}, spelledOut(os.Args[1:]), kong.Name("kvrouter"),
		kong.Description("kvrouter sends each LLM request to the worker whose KV cache already holds its prompt."),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, NoExpandSubcommands: true}),
		kong.ValueFormatter(describeFlag))
	if err != nil {
		fmt.Fprintf(os.Stderr, "kvrouter: %v\n%s", err, usageAfter(err))
		os.Exit(2)
	}
	command.BindTo(untilSignal(), (*context.Context)(nil))
	if err := command.Run(); err != nil {
		fmt.Fprintln(os.Stderr, "kvrouter:", err)
		os.Exit(1)
	}
}

// usageAfter says how to call the command that could not be parsed. It is empty for an error in a config file's text.
func usageAfter(err error) string {
	misuse, ok := errors.AsType[*kong.ParseError](err)
	if !ok {
		return ""
	}
	node := cmp.Or(misuse.Context.Selected(), misuse.Context.Model.Node)
	if node.Parent != nil && node.Parent.DefaultCmd == node { // the user may have meant any of its siblings
		node = node.Parent
	}
	usage := "Usage: " + strings.TrimSpace(misuse.Context.Model.Name+" "+strings.TrimSpace(node.Summary())) + "\n"
	var names []string
	for _, child := range node.Children {
		names = append(names, child.Name)
	}
	if len(names) > 0 {
		usage += "Commands: " + strings.Join(names, ", ") + "\n"
	}
	return usage + "Run \"" + node.FullPath() + " --help\" for more.\n"
}

// spelledOut takes the other usual ways to ask for help and for the version.
func spelledOut(args []string) []string {
	switch {
	case len(args) == 0:
		return []string{"--help"}
	case args[0] == "help":
		return append(args[1:], "--help")
	case args[0] == "--version":
		return []string{"version"}
	}
	return args
}

// describeFlag shows the default where a placeholder would hide it.
func describeFlag(value *kong.Value) string {
	if value.Default == "" || value.Flag == nil || value.Flag.PlaceHolder == "" {
		return value.Help
	}
	return value.Help + " Default: " + value.Default + "."
}

// untilSignal ends at the first signal. A second one then ends the process at once.
func untilSignal() context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		var cause error
		if <-signals == syscall.SIGTERM {
			cause = errTerminated
		}
		signal.Stop(signals)
		cancel(cause)
	}()
	return ctx
}
