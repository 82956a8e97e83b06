package replay

import (
	"container/list"
	"slices"

	"github.com/kvrouter/kvrouter/internal/block"
)

// PooledHitRate is the hit rate of one LRU cache of cacheTokens that sees every request at
// once. Like an engine, it keeps whole blocks, evicts a prompt from its end, and always computes the last token.
func (t *Trace) PooledHitRate(cacheTokens int) float64 {
	var (
		order         list.List // least recently used first
		held          = map[block.Key]*list.Element{}
		keys          []block.Key
		input, cached int
	)
	for _, r := range t.Requests {
		keys = block.NewScope(model, r.Adapter, "").AppendKeys(keys[:0], r.Blocks[:r.Input/t.BlockTokens], 1)
		input += r.Input
		for _, key := range keys[:(r.Input-1)/t.BlockTokens] {
			if held[key] == nil {
				break
			}
			cached += t.BlockTokens
		}
		for _, key := range slices.Backward(keys) {
			if element := held[key]; element != nil {
				order.MoveToBack(element)
			} else {
				held[key] = order.PushBack(key)
			}
		}
		for order.Len() > cacheTokens/t.BlockTokens {
			delete(held, order.Remove(order.Front()).(block.Key))
		}
	}
	return float64(cached) / float64(input)
}
