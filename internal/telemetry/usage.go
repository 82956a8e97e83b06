package telemetry

import (
	"cmp"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/kvrouter/kvrouter/internal/call"
)

const (
	// A gateway may name any number of tenants, and a resolver any number of adapters.
	maxAdapterRows, maxTenantRows = 1024, 2048
	other                         = "(other)"
)

type usage struct {
	input, output *prometheus.CounterVec

	mu          sync.Mutex
	rows        map[call.Account]*call.UsageRow
	adapterRows int
}

// observe returns the account that it counted the request under.
func (u *usage) observe(record *call.Record) call.Account {
	account := u.add(record)
	if used := record.Usage; used.HasPrompt {
		labels := []string{account.Model, account.Tenant, account.Adapter, strconv.FormatBool(record.Estimated)}
		u.input.WithLabelValues(labels...).Add(float64(used.Prompt))
		u.output.WithLabelValues(labels...).Add(float64(used.Output))
	}
	return account
}

func (u *usage) add(record *call.Record) call.Account {
	account := call.Account{Tenant: record.Tenant, Model: record.Model}
	// An unknown name that was forwarded is a client's text, until an engine has served it.
	if adapter := record.Target.Adapter; adapter.Digest != "" || adapter.EngineName != "" && record.Computed() {
		account.Adapter = record.Name
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	row, used := u.row(account), record.Usage
	row.Requests++
	if record.Status == http.StatusTooManyRequests {
		row.Refused++
	}
	row.PromptTokens, row.CachedTokens, row.OutputTokens = row.PromptTokens+used.Prompt, row.CachedTokens+used.Cached, row.OutputTokens+used.Output
	if record.Estimated {
		row.EstimatedTokens += used.Prompt + used.Output
	}
	return row.Account
}

// row gives up adapters' names first, so that one tenant's many adapters cost no other tenant its row.
func (u *usage) row(account call.Account) *call.UsageRow {
	if u.rows[account] == nil && account.Adapter != "" && u.adapterRows >= maxAdapterRows {
		account.Adapter = other
	}
	named := account.Adapter != "" && account.Adapter != other
	if u.rows[account] == nil && !named && len(u.rows)-u.adapterRows >= maxTenantRows {
		account.Tenant = other
	}
	if u.rows[account] == nil {
		account.Tenant, account.Adapter = strings.Clone(account.Tenant), strings.Clone(account.Adapter)
		u.rows[account] = &call.UsageRow{Account: account}
		if named {
			u.adapterRows++
		}
	}
	return u.rows[account]
}

// Usage returns what each account has used since the router started, those with the most tokens first.
func (m *Requests) Usage() []call.UsageRow {
	var rows []call.UsageRow
	m.usage.mu.Lock()
	for row := range maps.Values(m.usage.rows) {
		rows = append(rows, *row)
	}
	m.usage.mu.Unlock()
	slices.SortFunc(rows, func(a, b call.UsageRow) int {
		return cmp.Or(cmp.Compare(b.PromptTokens+b.OutputTokens, a.PromptTokens+a.OutputTokens),
			cmp.Compare(a.Tenant, b.Tenant), cmp.Compare(a.Model, b.Model), cmp.Compare(a.Adapter, b.Adapter))
	})
	return rows
}
