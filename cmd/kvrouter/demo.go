package main

import (
	"context"
	"os"

	"github.com/kvrouter/kvrouter/internal/demo"
)

type demoCommand struct{ demo.Options }

// Help is shown above the flags.
func (*demoCommand) Help() string {
	return "It compares the default policy with round-robin, kills a worker in mid-stream to show that the answer goes on, and then serves until Ctrl-C."
}

// Run runs the demo.
func (c *demoCommand) Run(ctx context.Context) error { return demo.Run(ctx, os.Stdout, c.Options) }
