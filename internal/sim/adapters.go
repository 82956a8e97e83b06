package sim

import (
	"cmp"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"

	"github.com/kvrouter/kvrouter/internal/sim/core"
)

const maxAdapters = 10_000

// adapters is the table of adapters that a process serves.
type adapters struct {
	server *Server

	mu     sync.Mutex
	byName map[string]adapter
	loads  map[string]int // over HTTP, by name; at most maxAdapters names
	lastID uint64
}

type adapter struct {
	name, path string
	scope      core.Scope
}

func newAdapters(s *Server) *adapters {
	a := &adapters{server: s, byName: map[string]adapter{}, loads: map[string]int{}}
	for _, name := range s.config.Adapters {
		a.add(name, "/adapters/"+name)
	}
	return a
}

func (a *adapters) find(name string) (adapter, bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	found, ok := a.byName[name]
	return found, ok
}

func (a *adapters) list() []adapter {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.SortedFunc(maps.Values(a.byName), func(x, y adapter) int { return cmp.Compare(x.name, y.name) })
}

// add needs the lock. vLLM reuses cached blocks when a name is loaded from the
// same path again; SGLang never does.
func (a *adapters) add(name, path string) {
	a.lastID++
	scope := core.Scope{Adapter: name, Version: path, AdapterID: a.lastID}
	if a.server.config.Engine == SGLang {
		scope.Version = strconv.FormatUint(a.lastID, 10) + "/"
	}
	a.byName[name] = adapter{name, path, scope}
}

func (a *adapters) countLoad(name string) {
	if a.loads[name] > 0 || len(a.loads) < maxAdapters {
		a.loads[name]++
	}
}

// checkLoad needs the lock. It fails as an engine would on reading the files.
func (a *adapters) checkLoad(name, path string) *refusal {
	if a.server.Faults().FailLoads || len(a.byName) >= maxAdapters {
		return refuse(http.StatusInternalServerError, "Call to add_lora method failed: the simulated engine could not load it")
	}
	if a.server.config.AnyAdapterPath {
		return nil
	}
	if _, err := os.Stat(filepath.Join(path, "adapter_config.json")); err != nil {
		return refuse(http.StatusNotFound, "Loading lora %s failed: No adapter found for %s", name, path)
	}
	return nil
}

func invalidInput(format string, args ...any) *refusal {
	r := invalid("", format, args...)
	r.kind = "InvalidUserInput"
	return r
}

func (a *adapters) load(r *request) error {
	if !a.server.hangWhile(r.Context(), func(f Faults) bool { return f.HangLoads }) {
		return r.Context().Err()
	}
	name, path := r.fields.text("lora_name"), r.fields.text("lora_path")
	inPlace := a.server.config.Engine == VLLM && string(r.fields["load_inplace"]) == "true"
	a.mu.Lock()
	defer a.mu.Unlock()
	switch _, loaded := a.byName[name]; {
	case name == "" || path == "":
		return invalidInput("Both 'lora_name' and 'lora_path' must be provided.")
	case name == a.server.config.Model:
		return invalidInput("The lora adapter '%s' conflicts with a served base model.", name)
	case loaded && a.server.config.Engine == SGLang:
		return invalidInput("Failed to load LoRA adapter %s because it is already loaded", name)
	case loaded && !inPlace:
		return invalidInput("The lora adapter '%s' has already been loaded. "+
			"If you want to load the adapter in place, set 'load_inplace' to True.", name)
	}
	if refused := a.checkLoad(name, path); refused != nil {
		return refused
	}
	a.add(name, path)
	a.countLoad(name)
	return nil
}

// unload forgets a name. As in the engines, its blocks stay cached.
func (a *adapters) unload(r *request) error {
	if !a.server.hangWhile(r.Context(), func(f Faults) bool { return f.HangUnloads }) {
		return r.Context().Err()
	}
	name := r.fields.text("lora_name")
	a.mu.Lock()
	defer a.mu.Unlock()
	switch _, loaded := a.byName[name]; {
	case name == "":
		return invalidInput("'lora_name' needs to be provided to unload a LoRA adapter.")
	case !loaded && a.server.config.Engine == SGLang:
		return invalidInput("LoRA with name %s does not exist.", name)
	case !loaded:
		return refuse(http.StatusNotFound, "The lora adapter '%s' cannot be found.", name)
	case a.server.Faults().FailUnloads:
		return refuse(http.StatusInternalServerError, "The simulated engine could not unload the adapter.")
	}
	delete(a.byName, name)
	return nil
}

// loadForTRT reads lora_request, and loads the adapter if it is new. The id
// alone keys the cache.
func (a *adapters) loadForTRT(r *request) (core.Scope, error) {
	var wanted fields
	var id uint64
	if r.fields.read("lora_request", &wanted) != nil || wanted.read("lora_int_id", &id) != nil ||
		!wanted.has("lora_int_id") || wanted.text("lora_name") == "" {
		return core.Scope{}, invalid("", "lora_request needs lora_name, and lora_int_id as an unsigned 64-bit integer.")
	}
	name, path := wanted.text("lora_name"), wanted.text("lora_path")
	scope := core.Scope{Adapter: strconv.FormatUint(id, 10), AdapterID: id}
	if known, _ := a.find(name); known.scope == scope {
		return scope, nil
	}
	if !a.server.hangWhile(r.Context(), func(f Faults) bool { return f.HangLoads }) {
		return scope, r.Context().Err()
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.byName[name].scope == scope {
		return scope, nil
	}
	if refused := a.checkLoad(name, path); refused != nil {
		return scope, invalid("", "%s", refused.message)
	}
	a.byName[name] = adapter{name, path, scope}
	a.countLoad(name)
	return scope, nil
}

func vllmLoad(p *process, w *reply, r *request) error {
	return vllmOutcome(w, r, "added", p.adapters.load(r))
}

func vllmUnload(p *process, w *reply, r *request) error {
	return vllmOutcome(w, r, "removed", p.adapters.unload(r))
}

func sglangLoad(p *process, w *reply, r *request) error {
	return sglangOutcome(p, w, p.adapters.load(r))
}

func sglangUnload(p *process, w *reply, r *request) error {
	return sglangOutcome(p, w, p.adapters.unload(r))
}

func vllmOutcome(w *reply, r *request, verb string, err error) error {
	if err != nil {
		return err
	}
	return w.send(http.StatusOK, "text/plain", []byte("Success: LoRA adapter '"+r.fields.text("lora_name")+"' "+verb+" successfully."))
}

func sglangOutcome(p *process, w *reply, err error) error {
	status, message, loaded := http.StatusOK, "", object{}
	if err != nil {
		status, message = http.StatusBadRequest, err.Error()
	}
	for _, adapter := range p.adapters.list() {
		loaded[adapter.name] = adapter.path
	}
	return w.send(status, "application/json", marshal(object{"success": err == nil, "error_message": message, "loaded_adapters": loaded}))
}
