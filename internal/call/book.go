package call

import (
	"context"

	"github.com/kvrouter/kvrouter/internal/router"
)

// book books the call's plan. If its model has no worker or no room, it plans again on another whose workers list the same name.
func (c *Call) book(ctx context.Context) (*router.Reservation, error) {
	for {
		reservation, err := c.bookLeg(ctx, c.nextLeg())
		if err == nil || ctx.Err() != nil || c.begun || !c.plan.Elsewhere(&c.routed) {
			return reservation, err
		}
		plan, planErr := c.makePlan(ctx)
		if planErr != nil {
			return nil, err
		}
		c.plan, c.record.Sides, c.record.PlannedModel = plan, plan.Sides(), plan.BaseModel()
		c.retry.earlier = nil // workers are judged only against their own model's
	}
}
