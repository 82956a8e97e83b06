package monitor

import (
	"fmt"
	"time"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	// saltRetry is the pause after a trial that failed or proved nothing, and saltRest that after one that passed.
	saltRetry = time.Minute
	saltRest  = 10 * time.Minute
)

// A SaltTrial sends one new prompt to a rank under two new salts. Its outcome goes to SaltsTried.
type SaltTrial struct {
	Target   engine.Target // with no salt or adapter
	Endpoint openai.Endpoint
}

// salts finds out whether a worker shares its cache among tenants. A hit that the router did not predict
// is only a sign of that, since another replica may have sent the prompt before. A trial is proof.
type salts struct {
	trial     SaltTrial
	running   bool
	notBefore time.Time
	shared    int // the tokens that crossed salts in the last trial
}

// suspectSalts starts a trial if a tenant was given much more than its own blocks.
func (m *Monitor) suspectSalts(now time.Time, r *Result) {
	unexpected := r.Usage.Cached - r.CachedTokens
	if r.Pull != nil {
		unexpected -= r.Pull.Tokens
	}
	if r.HasTenant && r.ShowsReuse && r.Usage.HasCached && unexpected >= max(r.CachedTokens, r.Target.Worker.BlockSize) {
		target := engine.Target{Worker: r.Target.Worker, Rank: r.Target.Rank, Ranks: r.Target.Ranks}
		m.trySalts(now, SaltTrial{Target: target, Endpoint: r.SaltedOn()})
	}
}

func (m *Monitor) trySalts(now time.Time, trial SaltTrial) {
	if s := &m.salts; !s.running && !now.Before(s.notBefore) {
		s.trial, s.running, m.actions.TrySalts = trial, true, &trial
	}
}

// SaltsTried takes the usage of a trial's second request. That is zero if the worker did not serve both.
func (m *Monitor) SaltsTried(now time.Time, second openai.Usage) {
	s := &m.salts
	s.running, s.notBefore = false, now.Add(saltRetry)
	switch {
	case !second.HasPrompt:
	case second.Cached > second.Prompt/2:
		s.shared = second.Cached
	default:
		s.shared, s.notBefore = 0, now.Add(saltRest)
	}
	m.Review(now)
}

func (m *Monitor) reviewSalts(now time.Time, raise raiser) {
	if s := &m.salts; s.shared > 0 {
		// Its events put every prompt in one scope, so only predictions can keep a tenant's conversation on it.
		raise(worker.ScopeIgnored, worker.Partial, fmt.Sprintf(
			"it shares its cache across salts, and so among tenants: on %s it reused %d tokens that were cached under another salt",
			s.trial.Endpoint, s.shared), "")
		m.trySalts(now, s.trial)
	}
}
