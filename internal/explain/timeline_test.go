package explain

import (
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
)

func TestTheRateIsOfItsOwnWindowHoweverOldTheFirstRequest(t *testing.T) {
	h, _ := newHistory()
	now := time.Now().Truncate(time.Second)
	h.Observe(coldRecord(0, 20, now.Add(-9*time.Minute)))
	for i := range 16 * 14 {
		h.Observe(coldRecord(i, 20, now.Add(-time.Duration(i)*time.Second/16)))
	}
	if rate := h.Timeline(now, Filter{}).Total.Rate; rate != 16 {
		t.Errorf("16 a second are shown as %v", rate)
	}
}

func TestEveryFigureIsKeptByModelAndTenant(t *testing.T) {
	h, _ := newHistory()
	now := time.Now()
	for i, pair := range []Filter{{"warm", "a"}, {"warm", "b"}, {"cold", "a"}} {
		record := coldRecord(i, 100, now.Add(-2*time.Second))
		record.Model, record.Tenant = pair.Model, pair.Tenant
		if pair.Model == "warm" {
			record.Usage = openai.Usage{Cached: 96, HasCached: true}
		}
		h.Observe(record)
	}
	all := h.Timeline(now, Filter{})
	if m, u := all.Models, all.Tenants; m[0].ReusedTokens != 192 || m[1].Name != "cold" || m[1].ReusedTokens != 0 || u[0].Name != "a" || u[0].Rate != 0.2 {
		t.Errorf("by model %+v, and by tenant %+v", m, u)
	}
	for filter, want := range map[Filter][2]int{{Model: "warm"}: {2, 0}, {Tenant: "a"}: {2, 100}, {"cold", "a"}: {1, 100}, {"cold", "b"}: {0, 0}} {
		requests, recent, missed := h.Timeline(now, filter).Total.Requests, len(h.Recent(9, filter, false)), h.MissedTokens(now, filter)["never_seen"]
		if requests != want[0] || recent != want[0] || missed != want[1] {
			t.Errorf("%v picks %d requests, %d recent ones and %d new tokens", filter, requests, recent, missed)
		}
	}
}
