package replay

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

// workload generates chats. Each belongs to a Zipf-popular tenant with a system prompt
// of its own, and each turn repeats the turns before it.
type workload struct {
	requests, tenants int
	systemBlocks      [2]int  // the least and the most
	hotShare          float64 // of chats use one more prompt, which is replaced three times
	openChats         int
	lastTurn          float64 // the chance that a chat ends
	adapters          bool    // each tenant has one
	seed              uint64
}

var (
	tenantWorkload  = workload{requests: 12000, tenants: 200, systemBlocks: [2]int{4, 32}, hotShare: 0.3, openChats: 400, lastTurn: 0.5}
	agentWorkload   = workload{requests: 5000, tenants: 5, systemBlocks: [2]int{16, 48}, openChats: 80, lastTurn: 0.04}
	adapterWorkload = workload{requests: 6000, tenants: 100, systemBlocks: [2]int{1, 4}, openChats: 100, lastTurn: 0.5, adapters: true}
)

// trace has Poisson arrivals at about one a second.
func (w workload) trace() *Trace {
	random := rand.New(rand.NewPCG(w.seed, 1))
	popular := rand.NewZipf(random, 1.01, 1, uint64(w.tenants-1))
	var lastID uint32
	extend := func(blocks []uint32, count int) []uint32 {
		blocks = slices.Clone(blocks)
		for range count {
			lastID++
			blocks = append(blocks, lastID)
		}
		return blocks
	}
	const hotPrompts = 4
	systems := make([][]uint32, w.tenants+hotPrompts)
	for i := range systems {
		systems[i] = extend(nil, w.systemBlocks[0]+random.IntN(w.systemBlocks[1]-w.systemBlocks[0]+1))
	}
	trace, chats := &Trace{BlockTokens: BlockTokens}, make([]Request, w.openChats)
	var at time.Duration
	for i := range w.requests {
		chat := &chats[random.IntN(len(chats))]
		if chat.Blocks == nil || random.Float64() < w.lastTurn || chat.Input > 120_000 {
			tenant := int(popular.Uint64())
			if random.Float64() < w.hotShare {
				tenant = w.tenants + i*hotPrompts/w.requests
			}
			*chat = Request{Blocks: extend(systems[tenant], 1)}
			if w.adapters {
				chat.Adapter = fmt.Sprint("adapter-", tenant)
			}
		}
		chat.Blocks = extend(chat.Blocks[:len(chat.Blocks)-1], 1+int(random.ExpFloat64()*2))
		chat.At, chat.Output = at, 1+int(random.ExpFloat64()*200)
		chat.Input = len(chat.Blocks)*BlockTokens - 1 - random.IntN(BlockTokens-1)
		trace.Requests = append(trace.Requests, *chat)
		at += time.Duration(random.ExpFloat64() * float64(time.Second))
	}
	return trace
}
