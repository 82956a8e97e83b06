package wire

import (
	"encoding/binary"

	"github.com/kvrouter/kvrouter/internal/sim/core"
)

// digest is a block's hash as an engine computes it. Shorter ones lead.
type digest [32]byte

func (d digest) short() uint64 { return binary.BigEndian.Uint64(d[:]) }

// digests remembers the engine's hash of each block that some tier holds,
// because children and removals need it again.
type digests map[uint64]heldBlock

type heldBlock struct {
	digest  digest
	copies  int
	partial bool
}

// store hashes the blocks of an event, and returns their parent's digest and then theirs.
func (d *digests) store(event *core.Event, blockSize int, root digest, hash func(parent digest, i int) digest) []digest {
	if *d == nil {
		*d = digests{}
	}
	chain := append(make([]digest, 0, len(event.Hashes)+1), root)
	if event.Start > 0 {
		chain[0] = (*d)[event.Parent].digest
	}
	for i, id := range event.Hashes {
		chain = append(chain, hash(chain[i], i))
		(*d)[id] = heldBlock{chain[i+1], (*d)[id].copies + 1, len(blockTokens(event, i, blockSize)) < blockSize}
	}
	return chain
}

func (d *digests) remove(id uint64) heldBlock {
	block := (*d)[id]
	if block.copies--; block.copies > 0 {
		(*d)[id] = block
	} else {
		delete(*d, id)
	}
	return block
}

// signedHashes writes digests as SGLang and TensorRT-LLM send them over ZMQ.
func (b *batch) signedHashes(chain []digest) {
	b.list(len(chain))
	for _, d := range chain {
		b.signed(int64(d.short()))
	}
}

// beginSignedStore writes the fields that open a store at a position in its
// chain, from the parent's digest followed by the blocks'.
func (b *batch) beginSignedStore(position int, chain []digest) {
	b.begin("BlockStored")
	b.field("block_hashes").signedHashes(chain[1:])
	if b.field("parent_block_hash"); position == 0 {
		b.null()
	} else {
		b.signed(int64(chain[0].short()))
	}
}
