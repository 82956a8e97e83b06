package app

import (
	"context"

	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/telemetry"
)

// watchRollouts counts each side's requests, and follows the adapters' sources.
func (r *Router) watchRollouts() {
	sides := telemetry.NewSides(r.Registry, r.catalog)
	r.observers, r.Core.Sides.Totals = append(r.observers, sides.Observe), sides.Totals
	r.run(func(ctx context.Context) {
		r.sourceWatch.Run(ctx, func(ctx context.Context, version lora.Version) error {
			_, err := r.gate.LoadAdapter(ctx, version)
			return err
		})
	})
}
