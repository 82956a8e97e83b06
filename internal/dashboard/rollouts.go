package dashboard

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/explain"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/router"
)

// sideRow is one side of a canary or an alias, with what this replica has served on it.
type sideRow struct {
	Name     string  `json:"name"`
	Side     string  `json:"side"`
	Share    float64 `json:"share"` // of new conversations, from 0 to 1
	Requests int     `json:"requests"`
	Errors   int     `json:"errors"`
	// Means over the requests that succeeded; 0 if none has.
	FirstToken float64 `json:"first_token_seconds"`
	Duration   float64 `json:"duration_seconds"`
}

func sideRows(adapters []lora.Adapter, aliases []lora.Alias, served []router.SideTotals, filter explain.Filter) (rows []sideRow) {
	add := func(name, side, label string, share float64, since time.Time) {
		if len(rows) >= maxSides {
			return
		}
		row := sideRow{Name: name, Side: label, Share: share}
		for _, t := range served {
			if t.Name == name && t.Side.Side == side && t.Since.Equal(since) {
				row.Requests, row.Errors = t.Requests, t.Errors
				row.FirstToken, row.Duration = t.FirstTokenSeconds/float64(max(t.FirstTokens, 1)), t.DurationSeconds/float64(max(t.Requests-t.Errors, 1))
			}
		}
		rows = append(rows, row)
	}
	baseOf := map[string]string{}
	for _, a := range adapters {
		baseOf[a.Name] = a.BaseModel
		if c := a.Canary; c != nil && filter.PicksModel(a.BaseModel) {
			add(a.Name, router.CurrentSide, fmt.Sprintf("current %.8s", a.Digest), 1-c.Percent/100, c.Since)
			add(a.Name, router.CanarySide, fmt.Sprintf("canary %.8s", c.Version.Digest), c.Percent/100, c.Since)
		}
	}
	for _, alias := range aliases {
		if !slices.ContainsFunc(alias.Targets, func(t lora.Target) bool { return filter.PicksModel(cmp.Or(baseOf[t.Model], t.Model)) }) {
			continue
		}
		var weights float64
		for _, target := range alias.Targets {
			weights += target.Weight
		}
		for _, target := range alias.Targets {
			add(alias.Name, target.Model, target.Model, target.Weight/weights, alias.Since)
		}
	}
	return rows
}
