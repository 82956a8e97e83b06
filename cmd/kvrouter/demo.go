package main

import (
	"context"
	"os"

	"github.com/kvrouter/kvrouter/internal/app"
	"github.com/kvrouter/kvrouter/internal/demo"
)

type demoCommand struct {
	app.Ports
	Exit bool `help:"Stop at the end, instead of serving on."`
}

// Run compares the default policy with round-robin, kills a worker in mid-stream, and then serves until a signal.
func (c *demoCommand) Run(ctx context.Context) error {
	return demo.Run(ctx, os.Stdout, c.Ports, !c.Exit)
}
