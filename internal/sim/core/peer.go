package core

import "time"

// Lacks returns the first block of a prompt that is in neither tier. It changes nothing.
func (e *Engine) Lacks(prompt Prompt) int {
	hashes := e.promptHashes(prompt)
	onDevice := e.cache.device.leading(hashes)
	return onDevice + e.cache.host.leading(hashes[onDevice:])
}

// OnHost counts the blocks of a prompt that the host tier has without a break, from the given one on. It changes nothing.
func (e *Engine) OnHost(prompt Prompt, first int) int {
	hashes := e.promptHashes(prompt)
	return e.cache.host.leading(hashes[min(first, len(hashes)):])
}

// Receive puts blocks that a peer has sent in the host tier, and announces them before any is on the device.
func (e *Engine) Receive(now time.Duration, prompt Prompt, first, count int) {
	e.runUntil(now)
	s := &sequence{Request: Request{Prompt: prompt}, hashes: e.promptHashes(prompt)}
	for i := first; i < min(first+count, len(s.hashes)); i++ {
		if e.cache.putOnHost(s.hashes[i]) {
			e.cache.noteStored(Host, s, i)
		}
	}
	e.publish(now)
}

func (e *Engine) promptHashes(prompt Prompt) []uint64 {
	hashes := e.cache.hashChain(prompt)
	return hashes[:min(len(hashes), prompt.Length/e.config.BlockSize)]
}
