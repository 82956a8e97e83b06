package index

import (
	"math/rand/v2"
	"testing"

	"github.com/kvrouter/kvrouter/internal/block"
)

func TestTheDirectoryMatchesAMapAndGivesItsMemoryBack(t *testing.T) {
	var d directory
	random, twin, keys := rand.New(rand.NewPCG(1, 2)), map[block.Key]*node{}, make([]block.Key, 8000)
	for i := range keys[1:] { // the zero key stays among them
		keys[i] = block.Key(random.Uint64())
	}
	for range 60000 {
		switch key := keys[random.IntN(len(keys))]; {
		case d.get(key) != twin[key]:
			t.Fatalf("key %x has the wrong node", key)
		case random.IntN(3) == 0:
			d.delete(key)
			delete(twin, key)
		default:
			twin[key] = &node{}
			d.put(key, twin[key])
		}
	}
	for _, key := range keys {
		d.delete(key)
	}
	for _, s := range d {
		if s.used != 0 || len(s.entries) > minEntries {
			t.Fatalf("an emptied shard uses %d of %d entries", s.used, len(s.entries))
		}
	}
}
