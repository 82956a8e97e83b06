package openai

import (
	"bytes"
	"slices"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

const (
	// maxScopedNames bounds how much a body can grow, since a scoped name may be longer than the client's.
	maxScopedNames = 4096
	// maxPartDepth is deeper than any API nests a content part. Each level reads its text again.
	maxPartDepth = 10
)

// peerFields point an engine at another process, or at state that only its own admin routes can make.
// Each is a top-level member, or a member of the object named first.
var peerFields = []struct {
	parent, name string
	splits       bool // it makes the request one leg of a split
}{
	{"", "ec_transfer_params", true}, {"vllm_xargs", "ec_transfer_params", true}, // vLLM
	{"", "bootstrap_host", true}, {"", "bootstrap_port", true}, {"", "bootstrap_room", true}, // SGLang
	{"", "disagg_prefill_dp_rank", true}, {"", "session_params", false}, {"custom_params", "supernode_peer", false},
	{"", "disaggregated_params", true}, // TensorRT-LLM
}

// peerField returns the name of a member of peerFields that the request has, or "".
func (r *Request) peerField(splitsOnly bool) string {
	for _, f := range peerFields {
		value := r.Field(f.name)
		if f.parent != "" {
			value = Member(r.Field(f.parent), f.name)
		}
		if !isNull(value) && (f.splits || !splitsOnly) {
			return f.name
		}
	}
	return ""
}

// nativePeerFields are those that only SGLang's own /generate reads.
var nativePeerFields = []string{"encoder_urls", "encoder_handoff", "http_worker_ipc", "kv_hints", "lora_id"}

// nativePeerField is peerField for a passed route.
func (r *Request) nativePeerField() string {
	for _, name := range nativePeerFields {
		if !isNull(r.Field(name)) {
			return name
		}
	}
	for parameters := range r.samplingParams {
		if !isNull(Member(Member(parameters, "custom_params"), "supernode_peer")) {
			return "supernode_peer"
		}
	}
	return ""
}

// IsLeg reports whether the request is one leg of a split that its client makes itself.
func (r *Request) IsLeg() bool { return r.peerField(true) != "" }

// RefusePeers returns an error if the request names another worker, or a session of the engine's. A tenant's may not.
func (r *Request) RefusePeers() error {
	name := r.peerField(false)
	if name == "" && r.Endpoint.IsPassed() {
		name = r.nativePeerField()
	}
	if name != "" {
		return apierror.Invalid(name, "%s is not accepted from a tenant: it names another worker or another request's state", name)
	}
	return nil
}

// ScopeNames passes through scope each name by which an engine finds a media item, a request or a conversation, and
// changes the body to hold the results. A body with no such name is not copied.
func (r *Request) ScopeNames(scope func(name string) string) error {
	n := nameScoper{splicer: splicer{body: r.Body}, scope: scope}
	// A key may be spelled with escapes.
	searchParts := slices.ContainsFunc([]string{`uuid"`, `content_hash"`, `\u00`}, func(text string) bool {
		return bytes.Contains(r.Body, []byte(text))
	})
	for _, f := range r.fields {
		switch name := string(f.name); name {
		case "rid", "session_id", "prompt_cache_key", "routing_key":
			n.scopeIDs(f.value, f.end)
		case "vllm_xargs":
			n.scopeMember(f.value, "session_id")
		case "conversation_params":
			n.scopeMember(f.value, "conversation_id")
		case "agent_hierarchy": // TensorRT-LLM groups requests by the ids in it
			n.set(f.value, f.end, dropped)
		case "mm_hashes", "mm_content_hashes": // like a part's content_hash, on SGLang's /generate
			n.set(f.value, f.end, dropped)
		case "image_data":
			if searchParts {
				n.findParts(f.value, 0, true)
			}
		case "messages", "system", "input", "query", "documents", "queries", "items", "data_1", "data_2", "text_1", "text_2":
			if searchParts && (name != "documents" || !r.Endpoint.Generates()) { // a chat's documents are text for its template
				n.findParts(f.value, 0, false)
			}
		}
	}
	if n.count > maxScopedNames {
		return apierror.Invalid("", "the request has more than %d uuids and other names", maxScopedNames)
	}
	if n.count == 0 {
		return nil
	}
	r.Body, r.fields = bytes.Join(append(n.pieces, r.Body[n.copied:]), nil), nil
	return r.locateFields()
}

// nameScoper replaces values of a valid body, from its start to its end.
type nameScoper struct {
	splicer
	scope func(string) string
	count int
}

func (n *nameScoper) set(start, end int, value func(raw []byte) []byte) {
	if raw := n.body[start:end]; !isNull(raw) {
		if n.count++; n.count <= maxScopedNames {
			n.replace(start, end, value(raw))
		}
	}
}

// scoped takes any value, because vLLM makes text of a uuid that is not.
func (n *nameScoper) scoped(raw []byte) []byte {
	name, isText := String(raw)
	if !isText {
		name = string(raw)
	}
	return Quote(n.scope(name))
}

func dropped([]byte) []byte { return []byte("null") }

// scopeIDs takes one id or a batch's list of them. To engines, an empty one is none.
func (n *nameScoper) scopeIDs(start, end int) {
	scopeOne := func(start, end int) {
		if string(n.body[start:end]) != `""` {
			n.set(start, end, n.scoped)
		}
	}
	if n.body[start] != '[' {
		scopeOne(start, end)
	}
	for start, end := range items(n.body, start) {
		scopeOne(start, end)
	}
}

func (n *nameScoper) scopeMember(at int, name string) {
	for m := range membersAt(n.body, at) {
		if string(m.name(n.body)) == name {
			n.scopeIDs(m.value, m.end)
		}
	}
}

// findParts follows only the members that hold content parts. A uuid anywhere else, as in a tool's arguments, is the prompt's text.
func (n *nameScoper) findParts(at, depth int, isPart bool) {
	if depth > maxPartDepth {
		return
	}
	for start := range items(n.body, at) {
		n.findParts(start, depth+1, isPart)
	}
	for m := range membersAt(n.body, at) {
		switch name := string(m.name(n.body)); {
		case name == "content" || name == "output" || isPart && name == "image_url":
			n.findParts(m.value, depth+1, true)
		case isPart && name == "uuid":
			n.set(m.value, m.end, n.scoped)
		case isPart && name == "content_hash": // SGLang can be told to trust it. Without it, the engine hashes the file.
			n.set(m.value, m.end, dropped)
		}
	}
}
