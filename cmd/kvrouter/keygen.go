package main

import (
	"context"
	"fmt"

	"github.com/kvrouter/kvrouter/internal/access"
)

// keygenCommand prints a new key for its holder, and the hash that goes in the tenants or admin tokens file.
type keygenCommand struct{}

func (keygenCommand) Run(_ context.Context) error {
	key := access.NewKey()
	_, err := fmt.Printf("key:  %s\nhash: %s\n", key, access.HashKey(key))
	return err
}
