package router

import (
	"context"
	"errors"
	"slices"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// resolvedModel is what a model name stands for.
type resolvedModel struct {
	model   *model
	adapter string // its engine-side name; empty for the base model
	source  pool.AdapterSource
	version lora.Version // if source is pool.Registry

	sides   []Side
	choices []choice
	others  []*model // their workers list the same name
}

// Sides returns the side of the alias, and then of the canary, that the plan is on.
func (p *Plan) Sides() []Side { return p.sides }

// resolution is the way from one request's model name to what serves it.
type resolution struct {
	router       *Router
	table        *nameTable
	request      *Request
	conversation *conversation // nil until there is a choice
	resolvedModel
}

// resolve finds what a request's model stands for. Unless it is a query, it may ask the resolvers, and notes the sides that it takes.
func (r *Router) resolve(ctx context.Context, request *Request) (resolvedModel, error) {
	r.AwaitStart(ctx)
	n := resolution{router: r, table: r.Members.names.Load(), request: request}
	name := request.Model
	if !n.table.isListed(name) {
		if alias, ok := r.config.Aliases.Lookup(name); ok {
			name = n.chooseTarget(alias)
		}
	}
	err := n.lookUp(name)
	if errors.Is(err, lora.ErrUnknown) && !request.QueryOnly {
		err = n.askResolvers(ctx, name)
	}
	if errors.Is(err, lora.ErrUnknown) {
		err = n.unknown(name)
	}
	if err == nil && n.conversation != nil && !request.QueryOnly {
		r.Sides.note(n.conversation, n.choices)
	}
	return n.resolvedModel, err
}

// lookUp resolves a name from memory alone.
func (n *resolution) lookUp(name string) error {
	table := n.table
	if m := table.base[name]; m != nil {
		n.chooseModel(name, m)
		return nil
	}
	if adapter, ok := n.router.config.Catalog.Adapter(name); ok {
		return n.takeVersion(n.chooseVersion(adapter))
	}
	if m := table.adapters[name]; m != nil {
		n.model, n.adapter, n.source = m, name, pool.Preloaded
		return nil
	}
	switch {
	case len(table.base) == 0:
		return apierror.New(apierror.Unavailable, "no_worker", "no worker has joined the router yet")
	case name != "":
		return lora.ErrUnknown
	case table.only == nil:
		return apierror.Invalid("model", "model is required, since several are served; /v1/models lists them")
	}
	n.chooseModel(table.only.name, table.only)
	return nil
}

func (n *resolution) askResolvers(ctx context.Context, name string) error {
	finder := n.router.config.Finder
	version, err := finder.Resolve(ctx, name)
	if err != nil {
		return err
	}
	n.table = n.router.Members.names.Load()
	if err := n.takeVersion(version); err != nil {
		return err
	}
	if n.model.hasLoaded(n.adapter) { // so no load will tell of it
		finder.Loaded(version)
	}
	return nil
}

func (n *resolution) unknown(name string) error {
	config := &n.router.config
	switch {
	case !config.Records.Synced() && !config.Fleet.Connected():
		return apierror.New(apierror.Unavailable, "registry_unavailable",
			"%q is not a base model, and the adapter registry cannot be read while NATS is down", name)
	case name != n.request.Model:
		return apierror.New(apierror.Unavailable, "no_worker", "no target of the alias %q is served", n.request.Model)
	// An engine-side name would reach a registered adapter past its owner's permissions.
	case n.table.only != nil && config.ForwardUnknown && !lora.IsEngineName(name) && !config.Catalog.Deleted(name):
		n.model, n.adapter, n.source = n.table.only, name, pool.Forwarded
		return nil
	}
	return ModelNotFound(name)
}

// ModelNotFound is the refusal of a name that does not exist, or that the caller may not know of.
func ModelNotFound(name string) error {
	refusal := apierror.New(apierror.NotFound, "model_not_found", "the model %q does not exist; /v1/models lists those that do", name)
	refusal.Param = "model"
	return refusal
}

func (n *resolution) choose(name string, options []option) int {
	if n.conversation == nil {
		n.conversation = conversationOf(n.request)
	}
	i, made := n.router.Sides.choose(n.conversation, name, options)
	n.choices = append(n.choices, made)
	return i
}

// reaches reports whether a worker could take the request for a base model or an adapter now.
func (n *resolution) reaches(name string) bool {
	if m := n.table.base[name]; m != nil {
		return n.anyWorker(n.table.sharing(name, m), func(*member) bool { return true })
	}
	if adapter, ok := n.router.config.Catalog.Adapter(name); ok {
		if canary := adapter.Canary; canary != nil {
			return canary.Percent < 100 && n.reachesVersion(adapter.Version) || canary.Percent > 0 && n.reachesVersion(canary.Version)
		}
		return n.reachesVersion(adapter.Version)
	}
	return n.anyWorker(n.table.sharing(name, n.table.adapters[name]), func(w *member) bool { return w.Adapter(name).State == worker.AdapterReady })
}

func (n *resolution) reachesVersion(version lora.Version) bool {
	engineName := version.EngineName()
	return n.anyWorker(n.table.basesOf(version), func(w *member) bool {
		return w.Adapter(engineName).State == worker.AdapterReady || w.Status.LoadsAdapters && !w.AgentCutOff
	})
}

// anyWorker reports whether some worker that the request could go to now passes a test.
func (n *resolution) anyWorker(models []*model, passes func(*member) bool) bool {
	return slices.ContainsFunc(models, func(m *model) bool {
		m.mu.RLock()
		defer m.mu.RUnlock()
		for w := range m.openTo(n.request) {
			if passes(w) {
				return true
			}
		}
		return false
	})
}

func (n *resolution) chooseTarget(alias lora.Alias) string {
	options, anyOpen := make([]option, len(alias.Targets)), false
	for i, target := range alias.Targets {
		reachable := n.reaches(target.Model)
		options[i], anyOpen = option{id: target.Model, weight: target.Weight, reachable: reachable}, anyOpen || reachable && target.Weight > 0
		options[i].continued = n.madePrevious(target.Model)
	}
	// A stored response cannot move, so its conversation ends where it began.
	if n.request.Previous != nil && !anyOpen {
		for i := range options {
			options[i].weight = 1
		}
	}
	target := alias.Targets[n.choose("alias "+alias.Name, options)].Model
	n.sides = append(n.sides, Side{Name: alias.Name, Side: target, Since: alias.Since})
	return target
}

// madePrevious reports whether a base model or an adapter made the response that the request continues.
func (n *resolution) madePrevious(name string) bool {
	if n.request.Previous == nil {
		return false
	}
	engineNames := []string{name}
	if n.table.base[name] != nil {
		engineNames[0] = ""
	} else if adapter, ok := n.router.config.Catalog.Adapter(name); ok {
		engineNames[0] = adapter.EngineName()
		if adapter.Canary != nil {
			engineNames = append(engineNames, adapter.Canary.Version.EngineName())
		}
	}
	models := n.router.modelsOf(n.table, name)
	return slices.ContainsFunc(engineNames, func(engineName string) bool { return n.continues(models, engineName) })
}

// continues reports whether the request continues a response that one of models made, with this adapter or with none.
func (n *resolution) continues(models []*model, engineName string) bool {
	previous := n.request.Previous
	return previous != nil && slices.ContainsFunc(models, func(m *model) bool {
		return previous.Preamble == preambleOf(n.request.Body, block.NewScope(m.name, engineName, n.request.Salt))
	})
}

func (n *resolution) chooseVersion(adapter lora.Adapter) lora.Version {
	canary := adapter.Canary
	if canary == nil {
		return adapter.Version
	}
	versions, weights := [...]lora.Version{adapter.Version, canary.Version}, [...]float64{100 - canary.Percent, canary.Percent}
	options := make([]option, len(versions))
	for i, version := range versions {
		models := n.table.basesOf(version)
		options[i] = option{id: version.Digest, weight: weights[i], reachable: n.reachesVersion(version)}
		// The response may be older than the canary, or than this replica.
		options[i].continued = n.continues(models, version.EngineName())
	}
	i := n.choose("canary "+adapter.Name, options)
	side := Side{Name: adapter.Name, Side: [...]string{CurrentSide, CanarySide}[i], Version: versions[i].Digest, Since: canary.Since}
	n.sides = append(n.sides, side)
	return versions[i]
}

// chooseModel shares a name among the models whose workers list it, by their numbers of workers.
// They cannot be one pool, since their keys differ and their weights may.
func (n *resolution) chooseModel(name string, first *model) {
	n.model = first
	models := n.table.shared[name]
	if models == nil {
		return
	}
	options := make([]option, len(models))
	for i, m := range models {
		options[i] = option{id: m.name, weight: float64(len(m.workersFor(n.request))), reachable: true}
	}
	chosen := n.choose("model "+name, options)
	n.model = models[chosen]
	for i, m := range models {
		if i != chosen && options[i].weight > 0 {
			n.others = append(n.others, m)
		}
	}
}

func (n *resolution) takeVersion(version lora.Version) error {
	resolved, err := n.table.resolveVersion(version)
	if err != nil {
		return err
	}
	n.adapter, n.source, n.version = resolved.adapter, resolved.source, version
	n.chooseModel(n.table.baseName(version.BaseModel), resolved.model)
	return nil
}

// resolveVersion is for a load that no request asks for.
func (t *nameTable) resolveVersion(version lora.Version) (resolvedModel, error) {
	models := t.basesOf(version)
	if len(models) == 0 {
		return resolvedModel{}, apierror.New(apierror.Unavailable, "no_worker",
			"adapter %q is for the model %q, which no worker serves", version.Name, version.BaseModel)
	}
	largest := slices.MaxFunc(models, func(a, b *model) int { return len(a.workersFor(&Request{})) - len(b.workersFor(&Request{})) })
	return resolvedModel{model: largest, adapter: version.EngineName(), source: pool.Registry, version: version}, nil
}

// Elsewhere confines a request to the workers of the other models that list its name. It reports false if there are none.
func (p *Plan) Elsewhere(request *Request) bool {
	var ids []string
	for _, m := range p.others {
		ids = append(ids, m.workersFor(request)...)
	}
	if ids != nil {
		request.Workers = ids
	}
	return ids != nil
}
