package pool

import (
	"fmt"
	"testing"

	"github.com/kvrouter/kvrouter/internal/index"
)

// BenchmarkSubmit books and releases prompts of 2,000 tokens, each of which one worker has cached.
func BenchmarkSubmit(b *testing.B) {
	for _, workers := range []int{8, 128} {
		b.Run(fmt.Sprint(workers, " workers"), func(b *testing.B) {
			r, requests := newRig(queued, workers), make([]*Request, workers)
			for i := range requests {
				requests[i] = ask(i, 2000, i, 5)
				r.store(i, index.Device, requests[i])
			}
			for i := 0; b.Loop(); i++ {
				r.Release(r.now, r.submit(requests[i%workers]), true, 0)
			}
		})
	}
}
