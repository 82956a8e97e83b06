package pulse

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestTickersThatStartApartTickTogetherUntilTheyEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const period = 50 * time.Millisecond
		ctx, cancel := context.WithCancel(t.Context())
		early := Every(ctx, period)
		<-early
		first := time.Now()
		time.Sleep(17 * time.Millisecond)
		late := Every(ctx, period)
		for n := time.Duration(1); n <= 3; n++ {
			<-late
			<-early
			if got := time.Since(first); got != n*period {
				t.Fatalf("both had ticked after %v, want %v", got, n*period)
			}
		}
		cancel()
		if time.Sleep(3 * period); len(early)+len(late) > 0 {
			t.Error("a tick came after the end")
		}
	})
}
