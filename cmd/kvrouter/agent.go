package main

import (
	"context"

	"github.com/kvrouter/kvrouter/internal/app"
)

type agentCommand struct{ app.AgentOptions }

// Help is shown above the flags.
func (*agentCommand) Help() string { return settingsHelp }

// Run reports until SIGTERM or Ctrl-C, and then says goodbye.
func (c *agentCommand) Run(ctx context.Context) error {
	catchHangUps() // an agent has nothing to reload
	log, err := c.NewLogger()
	if err != nil {
		return err
	}
	app.FollowMemoryLimit(log)
	agent, err := app.StartAgent(c.AgentOptions, log)
	if err != nil {
		return err
	}
	defer agent.Close()
	select {
	case err = <-agent.Failed():
	case <-ctx.Done():
	}
	return err
}
