package call

import (
	"context"

	"github.com/kvrouter/kvrouter/internal/lora"
)

// LoadAdapter returns once a worker has a version, with the name of the model that it is served on.
func (g *Gate) LoadAdapter(ctx context.Context, version lora.Version) (baseModel string, err error) {
	c := g.Begin(Scheduler, "", "")
	defer c.End(0, "")
	if err := c.AdmitLoad(version); err != nil {
		return "", err
	}
	if _, err := c.Next(ctx); err != nil {
		return "", err
	}
	return g.Router.BaseName(version.BaseModel), nil
}
