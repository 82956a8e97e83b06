package mirror

import (
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/index"
)

// tierSet has a bit for each index.Tier, or for the engine.Medium of the same number.
type tierSet uint8

const (
	deviceOnly tierSet = 1 << index.Device
	allTiers   tierSet = 1<<index.Tiers - 1
)

func (s tierSet) has(tier index.Tier) bool { return s&(1<<(tier&7)) != 0 }

// andSlower turns media into tiers: a block counts in its medium's tier and in every slower one.
func (s tierSet) andSlower() tierSet { return (s | -s) & allTiers }

// copies is how often the engine holds one handle. A repeated prompt can put thousands of copies on the GPU,
// while offload tiers hold a block once. Checkpoints store it as it is.
type copies uint32

const gpuCopies copies = 1<<30 - 1

var copyFields = [...]struct{ one, mask copies }{
	engine.GPU: {1, gpuCopies}, engine.CPU: {1 << 30, 1 << 30}, engine.Disk: {1 << 31, 1 << 31},
}

func (c copies) media() tierSet { return tierSet(min(c&gpuCopies, 1) | c>>30<<1) }

// after returns what an event about the handle leaves.
func (c copies) after(event *engine.Event) copies {
	field := copyFields[event.Medium]
	switch held := c & field.mask; {
	case event.Kind == engine.Stored && (held == 0 || held != field.mask && !event.Single):
		return c + field.one
	case event.Kind == engine.Removed && held != 0:
		return c - field.one
	case event.Kind == engine.Moved:
		return field.one
	case event.Kind == engine.Dropped:
		return 0
	}
	return c
}
