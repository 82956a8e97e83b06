package replay

import (
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
)

// Table is the report for a person to read.
func (r *Report) Table() string {
	var out strings.Builder
	pace := fmt.Sprintf("at %.4g a second", r.Rate)
	if r.Clients > 0 {
		pace = fmt.Sprintf("from %d clients", r.Clients)
	} else if r.Rate == 0 {
		pace = "at once"
	}
	if r.Simulated {
		fmt.Fprintf(&out, "%d requests %s, on %d simulated workers of %d cached tokens each\n\n", r.Requests, pace, r.Workers, r.CacheTokens)
	} else {
		fmt.Fprintf(&out, "%d requests %s, on a live endpoint\n\n", r.Requests, pace)
	}
	table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "POLICY\tHIT RATE\tTTFT MEAN\tP50\tP99\tTPOT MEAN\tP99\tSLO MET\tOVER %dK", LongPrompt/1000)
	if r.AdapterLoads > 0 {
		fmt.Fprint(table, "\tADAPTER LOADS")
	}
	movesKV := slices.ContainsFunc(r.Policies, func(p PolicyReport) bool { return p.Splits+p.Pulls > 0 })
	if movesKV {
		fmt.Fprint(table, "\tSPLITS\tPULLS")
	}
	if r.Capacity > 0 {
		fmt.Fprint(table, "\tCAPACITY")
	}
	if r.Clients > 0 {
		fmt.Fprint(table, "\tLATER TURNS' P99\tTHROUGHPUT")
	}
	for _, p := range r.Policies {
		fmt.Fprintf(table, "\n%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s", p.Policy, percent(p.HitRate),
			seconds(p.TTFTMean), seconds(p.TTFTP50), seconds(p.TTFTP99), seconds(p.TPOTMean), seconds(p.TPOTP99),
			percent(&p.GoalMet), percent(p.LongGoalMet))
		if r.AdapterLoads > 0 {
			fmt.Fprintf(table, "\t%d", p.AdapterLoads)
		}
		if movesKV {
			fmt.Fprintf(table, "\t%d\t%d", p.Splits, p.Pulls)
		}
		if r.Capacity > 0 {
			fmt.Fprintf(table, "\t%.2f/s", p.Capacity)
		}
		if r.Clients > 0 {
			fmt.Fprintf(table, "\t%s\t%.2f/s", seconds(p.LaterTTFTP99), p.Rate)
		}
	}
	table.Flush() // a strings.Builder cannot fail
	fmt.Fprintf(&out, "\n\nOne pooled cache of %d x %d tokens would hit %s.\n", r.Workers, r.CacheTokens, percent(&r.PooledHitRate))
	if r.Capacity > 0 {
		fmt.Fprintf(&out, "Capacity is the highest rate at which %.0f%% of requests meet the SLO.\n", 100*Attainment)
	}
	for _, p := range r.Policies {
		if p.HitRate == nil {
			fmt.Fprintf(&out, "%s: no response reported cached_tokens; vLLM needs --enable-prompt-tokens-details, and SGLang --enable-cache-report.\n", p.Policy)
		}
		if p.Failed > 0 {
			fmt.Fprintf(&out, "%s: %d requests failed, and count only as missing the SLO. The first: %s\n", p.Policy, p.Failed, p.FirstFailure)
		}
	}
	return out.String()
}

func percent(share *float64) string {
	if share == nil {
		return "-"
	}
	return fmt.Sprintf("%.1f%%", 100**share)
}

func seconds(value float64) string {
	switch {
	case value == 0:
		return "-"
	case value < 0.1:
		return fmt.Sprintf("%.1f ms", 1000*value)
	case value < 1:
		return fmt.Sprintf("%.0f ms", 1000*value)
	}
	return fmt.Sprintf("%.2f s", value)
}
