package main

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"syscall"

	"github.com/kvrouter/kvrouter/internal/app"
)

type serveCommand struct{ app.ServeOptions }

// Help is shown above the flags.
func (*serveCommand) Help() string {
	return "Name its workers, as in \"kvrouter serve --worker http://127.0.0.1:8000\", have --discover find them, " +
		"or let agents join through --nats or --nats-listen.\n\n" + settingsHelp
}

const settingsHelp = "Every flag is also a variable (--state-dir is KVROUTER_STATE_DIR) and a key of the --config file."

// catchHangUps keeps SIGHUP from ending the process, for as long as it runs.
func catchHangUps() <-chan os.Signal {
	hangUps := make(chan os.Signal, 1)
	signal.Notify(hangUps, syscall.SIGHUP)
	return hangUps
}

// parseAgain reads the config file as it is now, under the same flags and variables.
func parseAgain() (app.ServeOptions, error) {
	var parsed commands
	_, err := app.Parse(&parsed, os.Args[1:])
	return parsed.Serve.ServeOptions, err
}

// Run serves until SIGTERM or Ctrl-C, and then drains. SIGHUP reloads.
func (c *serveCommand) Run(ctx context.Context) error {
	hangUps := catchHangUps()
	log, err := c.NewLogger()
	if err != nil {
		return err
	}
	app.FollowMemoryLimit(log)
	app.CollectSooner()
	router, err := app.StartRouter(c.ServeOptions, log)
	if err != nil {
		return err
	}
	if len(c.Worker) == 0 && len(c.Discover) == 0 && c.NATS == "" && c.NATSListen == "" {
		log.Warn("no worker is given; name one with --worker, --discover or kvrouter workers add, or let agents in with --nats or --nats-listen")
	}
	for err == nil && ctx.Err() == nil {
		select {
		case err = <-router.Failed():
		case <-ctx.Done():
		case <-hangUps:
			router.Reload(parseAgain)
		}
	}
	// The pause is for load balancers, which a person at a terminal does not have.
	if !errors.Is(context.Cause(ctx), errTerminated) {
		c.DrainPause = 0
	}
	router.Drain(c.DrainPause)
	return err
}
