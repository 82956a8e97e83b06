package wire

import (
	"crypto/sha256"
	"encoding/binary"

	"github.com/tinylib/msgp/msgp"

	"github.com/kvrouter/kvrouter/internal/sim/core"
)

// SGLang writes SGLang's events. A scope that the layout hides is left out of
// the hashes too, so its blocks look exactly like the base model's.
type SGLang struct {
	PageSize int
	Rank     int
	Layout   Layout
	// Eagle sends each token paired with the next; it needs core.Rules.Lookahead.
	Eagle bool

	held digests
}

var sglangMedia = [...]string{core.Device: "GPU", core.Host: "CPU_PINNED"}

// Encode implements Encoder.
func (s *SGLang) Encode(unixSeconds float64, events []core.Event) []byte {
	b := &batch{arrays: s.Layout.IsArray()}
	for i := range events {
		switch event := &events[i]; event.Kind {
		case core.Stored:
			s.stored(b, event)
		case core.Removed:
			var gone []digest
			for _, id := range event.Hashes {
				gone = append(gone, s.held.remove(id).digest)
			}
			b.begin("BlockRemoved")
			b.field("block_hashes").signedHashes(gone)
			b.field("medium").text(sglangMedia[event.Tier])
		case core.Cleared:
			b.begin("AllBlocksCleared")
			clear(s.held)
		case core.Moved: // SGLang copies between tiers
		}
	}
	return b.payload(unixSeconds, s.Rank)
}

func (s *SGLang) visible(scope core.Scope) core.Scope {
	if s.Layout == ArrayNoSalt {
		scope.Salt = ""
	}
	if s.Layout != Map && s.Layout != "" {
		scope.Adapter, scope.Version = "", ""
	}
	return scope
}

func (s *SGLang) stored(b *batch, event *core.Event) {
	scope := s.visible(event.Scope)
	root := sglangRoot(scope)
	chain := s.held.store(event, s.PageSize, root, func(parent digest, i int) digest {
		return s.hashPage(parent, event, i)
	})
	pages := len(event.Hashes)
	if b.arrays { // releases that wrote arrays did not merge pages
		pages = 1
	}
	for first := 0; first < len(event.Hashes); first += pages {
		b.beginSignedStore(event.Start+first, chain[first:first+pages+1])
		b.field("token_ids").list(pages * s.PageSize)
		for i := first * s.PageSize; i < (first+pages)*s.PageSize; i++ {
			if s.Eagle {
				b.tokens([]uint32{event.Tokens[i], tokenAfter(event, i)})
			} else {
				b.unsigned(uint64(event.Tokens[i]))
			}
		}
		b.field("block_size").signed(int64(s.PageSize))
		b.field("lora_id").null()
		b.field("medium").text(sglangMedia[event.Tier])
		writeSGLangScope(b, scope)
	}
}

func writeSGLangScope(b *batch, scope core.Scope) {
	if scope.Salt != "" {
		if b.field("cache_salt"); b.arrays {
			b.body = msgp.AppendString(msgp.AppendMapHeader(b.body, 1), "cache_salt")
		}
		b.text(scope.Salt)
	}
	if scope.Adapter != "" {
		b.field("lora_name").text(scope.Adapter)
	}
}

func tokenAfter(event *core.Event, i int) uint32 {
	if i+1 < len(event.Tokens) {
		return event.Tokens[i+1]
	}
	return event.NextToken
}

// sglangRoot is zero when a first page has nothing before it. How an adapter
// enters is our own choice: all that is known is that each load hashes differently.
func sglangRoot(scope core.Scope) (root digest) {
	if scope.Salt != "" {
		root = sha256.Sum256([]byte("sglang-cache-salt-v1\x00" + scope.Salt))
	}
	if scope.Adapter != "" {
		root = sha256.Sum256(append(root[:], scope.Adapter+"\x00"+scope.Version...))
	}
	return root
}

func (s *SGLang) hashPage(parent digest, event *core.Event, page int) digest {
	input := make([]byte, 0, 256)
	if parent != (digest{}) {
		input = append(input, parent[:]...)
	}
	for i := page * s.PageSize; i < (page+1)*s.PageSize; i++ {
		input = binary.LittleEndian.AppendUint32(input, event.Tokens[i])
		if s.Eagle {
			input = binary.LittleEndian.AppendUint32(input, tokenAfter(event, i))
		}
	}
	return sha256.Sum256(input)
}
