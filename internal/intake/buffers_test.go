package intake

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"testing/iotest"
)

func TestAReusedBufferHoldsOnlyItsNewBody(t *testing.T) {
	random, limits := rand.New(rand.NewPCG(1, 2)), Limits{Bytes: 4 * maxPooledBytes}
	sizes := []int{0, 1, minPooledBytes - 1, minPooledBytes, minPooledBytes + 1, maxPooledBytes, maxPooledBytes + 1}
	for range 100 {
		sizes = append(sizes, random.IntN(1<<random.IntN(20)))
	}
	var held, heldWant []byte
	for i, size := range sizes {
		for _, announced := range []int64{int64(size), -1} {
			want, share := bytes.Repeat([]byte{byte(i)}, size), NewBudget(limits.Bytes).NewShare("", 1)
			got, err := limits.fill(iotest.HalfReader(bytes.NewReader(want)), announced, &share, func() {})
			if err != nil || !bytes.Equal(got, want) || !bytes.Equal(held, heldWant) {
				t.Fatalf("reading %d bytes gave %d, or changed the body before it: %v", size, len(got), err)
			}
			if int64(cap(got)) > share.Held()*5/4 {
				t.Fatalf("a body that is charged %d bytes holds %d", share.Held(), cap(got))
			}
			Recycle(held)
			held, heldWant = got, want
		}
	}
}
