package pool

import (
	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
)

// forkCredit is what a block is worth that a hybrid model holds but cannot reuse for this prompt.
// The request misses, but the engine then keeps the window at the fork, and later requests hit there.
// With no credit, prompts that share a document would scatter and none would ever hit.
const forkCredit = 0.25

// cutToHitPoints shortens a hybrid rank's overlaps to where a hit can end. keys are the blocks that a hit may cover.
// It returns how many blocks of the best overlap that took away, past those that are predicted to hit all the same.
func (r *Rank) cutToHitPoints(keys []block.Key, mirrored *index.Overlap, inFlight *int32, predicted int32) (lost int32) {
	var before, after int32
	for tier, blocks := range mirrored {
		if blocks = min(blocks, int32(len(keys))); blocks > 0 && r.trustsMirror() {
			mirrored[tier] = int32(r.Follower.HitEnd(index.Tier(tier), keys[:blocks]))
			before, after = max(before, blocks), max(after, mirrored[tier])
		}
	}
	shared := min(*inFlight, int32(len(keys)))
	*inFlight = 0
	// A prompt of whole blocks has its hit point one block before its end.
	for end := max(1, shared-1); end <= shared; end++ {
		if r.openHitPoints[keys[end-1]] > 0 {
			*inFlight = end
		}
	}
	return max(before, shared, predicted) - max(after, *inFlight, predicted)
}

// openHitPoint predicts the hit point that a prompt in flight leaves on a hybrid rank: where a repeat of it would hit.
func (r *Reservation) openHitPoint(prompt int) {
	if !r.rank.Follower.Windowed() {
		return
	}
	keys := r.rank.Worker.reusableKeys(r.keys(prompt), r.prompt(prompt).Length)
	if len(keys) == 0 {
		return
	}
	if r.rank.openHitPoints == nil {
		r.rank.openHitPoints = map[block.Key]int{}
	}
	r.rank.openHitPoints[keys[len(keys)-1]]++
	r.hitPoints = append(r.hitPoints, keys[len(keys)-1])
}

func (r *Reservation) closeHitPoints() {
	for _, key := range r.hitPoints {
		r.rank.openHitPoints[key]--
		if r.rank.openHitPoints[key] == 0 {
			delete(r.rank.openHitPoints, key)
		}
	}
	r.hitPoints = nil
}

// reusableKeys leaves out the blocks of a prompt that the engine always computes.
func (w *Worker) reusableKeys(keys []block.Key, promptTokens int) []block.Key {
	size := w.Status.BlockSize
	return keys[:w.Addressing.Reusable(len(keys)*size, promptTokens, size)/size]
}
