package mirror

import (
	"math/rand/v2"
	"testing"
)

func TestTheTableAgreesWithAMap(t *testing.T) {
	for _, hashes := range []uint64{10, 7000} {
		random, want := rand.New(rand.NewPCG(hashes, 0)), map[uint64]int{}
		var got table[int]
		for step := 1; step < 100_000; step++ {
			hash := random.Uint64N(hashes)
			switch id, value := got.find(hash); {
			case value == nil && want[hash] == 0:
				_, value, _ = got.claim(hash)
				*value, want[hash] = step, step
			case value != nil && *value == want[hash]:
				if again, _, added := got.claim(hash); again != id || added {
					t.Fatalf("step %d: hash %d is at %d and at %d", step, hash, id, again)
				}
				got.delete(id)
				delete(want, hash)
			default:
				t.Fatalf("step %d: hash %d is at %d, and should have the value %d", step, hash, id, want[hash])
			}
		}
		for id, value := range got.all() {
			if want[got.hashOf(id)] != *value {
				t.Fatalf("position %d has the value %d", id, *value)
			}
			got.delete(id)
		}
		if room := len(got.pages) * pageEntries; got.used != 0 || room > int(hashes)+pageEntries {
			t.Errorf("%d entries are left, in room for %d", got.used, room)
		}
	}
}

func TestABlockThatComesAndGoesKeepsOneSlot(t *testing.T) {
	var blocks table[int]
	for range 20 {
		id, _, _ := blocks.claim(7)
		blocks.delete(id)
	}
	if blocks.taken != 1 {
		t.Errorf("%d slots are taken", blocks.taken)
	}
}
