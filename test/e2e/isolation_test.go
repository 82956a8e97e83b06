package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

const twoTenants = `tenants: [{name: a, keys: [<a>]}, {name: b, keys: [<b>]}]`

func TestNamesReachTheEngineScopedByTenant(t *testing.T) {
	t.Parallel()
	const body = `{"model":"m","rid":"mine","messages":[{"role":"user","content":[{"type":"image_url","image_url":null,"uuid":"mine"}]}]}`
	headers := []string{"x-session-id", "mine", "x-override-rid", "mine", "x-override-bootstrap-host", "mine", "x-sgl-supernode-peer", "mine"}
	engine := startMock(t, "a", answerOK)
	r := serveMocks(t, []*mock{engine}, "--tenants", keyFile(t, twoTenants))
	var names []string
	for _, key := range []string{"a", "b", "a"} {
		r.Served(openai.Chat, body, bearer(key, headers...)...)
		got, header := engine.received()[len(names)], engine.lastHeader()
		name := header.Get("X-Session-Id")
		if strings.Contains(fmt.Sprint(got, header), "mine") || name == "" || strings.Count(got, name) != 2 {
			t.Errorf("the engine got %s and %v", got, header)
		}
		names = append(names, name)
	}
	if names[0] == names[1] || names[0] != names[2] {
		t.Errorf("tenants a, b and a have the names %q", names)
	}

	serveMocks(t, []*mock{engine}).Served(openai.Chat, body, headers...)
	if got, header := engine.received()[len(names)], engine.lastHeader(); got != body || strings.Count(fmt.Sprint(header), "mine") != 4 {
		t.Errorf("with no tenants the engine got %s and %v", got, header)
	}
}

func TestOnlyWithoutTenantsMayARequestNameAPeer(t *testing.T) {
	t.Parallel()
	engines := []*mock{startMock(t, "a", answerOK)}
	shared, open := serveMocks(t, engines, "--tenants", keyFile(t, twoTenants)), serveMocks(t, engines)
	for field, value := range map[string]any{
		"bootstrap_host": "peer", "bootstrap_port": 1, "bootstrap_room": 0, "disagg_prefill_dp_rank": 1, "session_params": rig.Body{"id": "s"},
		"disaggregated_params": rig.Body{}, "ec_transfer_params": rig.Body{},
		"vllm_xargs": rig.Body{"ec_transfer_params": "x"}, "custom_params": rig.Body{"supernode_peer": "peer"},
	} {
		reply := shared.Post(openai.Chat, hello.With(field, value), bearer("a")...)
		if reply.Status != http.StatusBadRequest || !strings.Contains(string(reply.Body), "not accepted from a tenant") {
			t.Errorf("%s: %v", field, reply)
		}
		shared.Served(openai.Chat, hello.With(field, nil), bearer("a")...)
		open.Served(openai.Chat, hello.With(field, value))
	}
}

func TestErrorsNameNoModelThatTheTenantMayNotUse(t *testing.T) {
	t.Parallel()
	const complaint = `{"error":{"message":"have:\nsecret/base, own-sql, own. secret/base-2 is unknown","own":1}}`
	const public = `{"error":{"message":"have:\n(another model), own-sql, (another model). secret/base-2 is unknown","own":1}}`
	engine := startMock(t, "a", func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Streamed") != "" {
			send(w, chunk("own")+"data: "+complaint+"\n\n"+done)
			return
		}
		w.WriteHeader(http.StatusBadRequest)
		fmt.Fprint(w, complaint)
	})
	other := rig.Worker(t, sim.Config{Name: "b", Model: "secret/base", Adapters: []string{"own", "own-sql"}})
	r := rig.Start(t, "--tokenizer", "builtin", "--worker", engine.URL+",engine=generic,name=a", "--worker", other.Spec(),
		"--tenants", keyFile(t, `tenants: [{name: a, keys: [<a>], models: [m, own-sql], permissions: [pin]}]`))
	r.AwaitReady()
	rig.Eventually(t, "every model is known", func() bool { return len(r.Core.Models()) == 4 })

	if got := r.Post(openai.Chat, hello, bearer("a")...); string(got.Body) != public {
		t.Errorf("an engine's error came as %v", got)
	}
	got := r.Post(openai.Chat, hello.With("stream", true), bearer("a", "x-streamed", "1")...)
	if !strings.HasPrefix(string(got.Body), chunk("own")+"data: "+public) {
		t.Errorf("an error in a stream came as %v", got)
	}
	if got := r.Post(openai.Chat, hello.With("user", "own"), bearer("a")...); !strings.Contains(string(got.Body), " own. ") {
		t.Errorf("a guess is confirmed by being hidden: %v", got)
	}
	got = r.Post(openai.Chat, hello.With("model", "own-sql"), bearer("a", "x-kvrouter-worker", "absent")...)
	if got.Status != http.StatusNotFound || strings.Contains(string(got.Body), "secret") {
		t.Errorf("the router's own error came as %v", got)
	}
}
