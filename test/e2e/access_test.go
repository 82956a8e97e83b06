package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/dashboard"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// replaceKeyFile writes a file by renaming, with each <KEY> in the text turned into that key's hash.
func replaceKeyFile(t *testing.T, path, text string) string {
	t.Helper()
	text = regexp.MustCompile(`<[a-z-]+>`).ReplaceAllStringFunc(text, func(key string) string { return access.HashKey(strings.Trim(key, "<>")) })
	if err := os.WriteFile(path+".new", []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	if err := os.Rename(path+".new", path); err != nil {
		t.Fatal(err)
	}
	return path
}

func keyFile(t *testing.T, text string) string {
	t.Helper()
	return replaceKeyFile(t, filepath.Join(t.TempDir(), "keys"), text)
}

func bearer(key string, more ...string) []string {
	if key == "" {
		return more
	}
	return append([]string{"Authorization", "Bearer " + key}, more...)
}

const tokenPerRole = `tokens:
- {role: read, keys: [<read>]}
- {role: schedule, keys: [<schedule>]}
- {role: admin, keys: [<admin>]}`

// leastRoles is the policy, stated apart from the code that enforces it. An RPC that is missing here fails the test.
var leastRoles = map[string]access.Role{
	"ListWorkers": access.Read, "ListLoras": access.Read, "GetLoraHistory": access.Read,
	"ExplainRequest": access.Read, "SummarizeMisses": access.Read, "ListAliases": access.Read, "ListSides": access.Read,

	"Query": access.Schedule, "Reserve": access.Schedule,
	"PrefillDone": access.Schedule, "Renew": access.Schedule, "Release": access.Schedule,

	"AddWorker": access.Admin, "RemoveWorker": access.Admin,
	"DrainWorker": access.Admin, "UndrainWorker": access.Admin, "Diagnose": access.Admin,
	"AddLora": access.Admin, "RemoveLora": access.Admin, "RollbackLora": access.Admin,
	"SetLoraCanary": access.Admin, "PromoteLora": access.Admin, "AbortLora": access.Admin, "KeepLora": access.Admin,
	"PruneLoras": access.Admin, "SetAlias": access.Admin, "RemoveAlias": access.Admin,
	"BackUpRegistry": access.Admin, "RestoreRegistry": access.Admin,
}

// tryEveryToken checks one door. call returns the HTTP status that a token gets.
func tryEveryToken(t *testing.T, door string, need access.Role, call func(token string) int) {
	t.Helper()
	for token, role := range map[string]access.Role{
		"": 0, "wrong": 0, "tenant-key": 0, access.HashKey("admin"): 0, "read": access.Read, "schedule": access.Schedule, "admin": access.Admin,
	} {
		want := 0 // admitted, whatever the call then makes of its empty arguments
		if role == 0 {
			want = http.StatusUnauthorized
		} else if role < need {
			want = http.StatusForbidden
		}
		got := call(token)
		if refused := got == http.StatusUnauthorized || got == http.StatusForbidden; (refused || want != 0) && got != want {
			t.Errorf("%s needs the role %v, and answers the token %q with %d", door, need, token, got)
		}
	}
}

func TestEveryAdminRouteAndRPCRefusesAMissingWrongOrLowToken(t *testing.T) {
	t.Parallel()
	r := rig.Serve(t, nil, "--admin-tokens", keyFile(t, tokenPerRole), "--tenants", keyFile(t, "tenants: [{name: a, keys: [<tenant-key>]}]"))
	conn := r.Dial()
	withToken := func(token string) context.Context {
		return metadata.AppendToOutgoingContext(t.Context(), bearer(token)...)
	}
	asHTTP := func(err error) int {
		return map[codes.Code]int{codes.Unauthenticated: http.StatusUnauthorized, codes.PermissionDenied: http.StatusForbidden}[status.Code(err)]
	}

	var served struct {
		Paths map[string]map[string]struct{ OperationID string }
	}
	if reply := r.Do(http.MethodGet, r.AdminURL+"/openapi.json", nil, bearer("read")...); json.Unmarshal(reply.Body, &served) != nil {
		t.Fatalf("the OpenAPI file is not served: %v", reply)
	}
	routed := map[string]bool{}
	for template, operations := range served.Paths {
		url := r.AdminURL + regexp.MustCompile(`\{[^}]*\}`).ReplaceAllString(template, "absent")
		for method, operation := range operations {
			name := strings.TrimPrefix(operation.OperationID, "Router_")
			routed[name] = true
			tryEveryToken(t, method+" "+template, leastRoles[name], func(token string) int {
				reply := r.Do(strings.ToUpper(method), url, nil, bearer(token)...)
				if strings.Contains(string(reply.Body), "there is no route") {
					t.Errorf("the OpenAPI file lists %s %s, which is not served", method, template)
				}
				return reply.Status
			})
		}
	}
	for _, method := range pb.Router_ServiceDesc.Methods {
		name := method.MethodName
		if leastRoles[name] == 0 || !routed[name] {
			t.Errorf("%s needs an entry in leastRoles, and a route in the OpenAPI file", name)
		}
		tryEveryToken(t, name, leastRoles[name], func(token string) int {
			return asHTTP(conn.Invoke(withToken(token), "/"+pb.Router_ServiceDesc.ServiceName+"/"+name, &emptypb.Empty{}, &emptypb.Empty{}))
		})
	}
	if len(pb.Router_ServiceDesc.Streams) > 0 {
		t.Error("this test does not cover streaming RPCs")
	}

	pages := []string{"/metrics", "/openapi.json"}
	for pattern := range (&dashboard.Dashboard{}).Routes() {
		pages = append(pages, strings.TrimSuffix(strings.TrimPrefix(pattern, "GET "), "{$}"))
	}
	for _, path := range pages {
		tryEveryToken(t, path, access.Read, func(token string) int { return r.Do(http.MethodGet, r.AdminURL+path, nil, bearer(token)...).Status })
	}
	tryEveryToken(t, "reflection", access.Read, func(token string) int {
		stream, err := grpc_reflection_v1.NewServerReflectionClient(conn).ServerReflectionInfo(withToken(token))
		if err == nil {
			_ = stream.CloseSend()
			_, err = stream.Recv()
		}
		return asHTTP(err)
	})

	for _, url := range []string{r.AdminURL + "/healthz", r.AdminURL + "/readyz", r.URL + "/health"} {
		if reply := r.Do(http.MethodGet, url, nil); reply.Status != http.StatusOK {
			t.Errorf("the probe %s answered %v", url, reply)
		}
	}
	if _, err := grpc_health_v1.NewHealthClient(conn).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{}); err != nil {
		t.Errorf("the gRPC probe: %v", err)
	}
}

// anyEndpointBody returns a body that is valid for the endpoint.
func anyEndpointBody(endpoint openai.Endpoint, text string) rig.Body {
	switch endpoint {
	case openai.Chat, openai.Messages, openai.CountTokens:
		return rig.Chat("demo", text)
	case openai.Score:
		return rig.Body{"model": "demo", "queries": text, "documents": []string{text}}
	case openai.Responses, openai.Embeddings, openai.Classify, openai.Pooling:
		return rig.Body{"model": "demo", "input": text}
	case openai.Rerank:
		return rig.Body{"model": "demo", "query": text, "documents": []string{text}}
	}
	return rig.Body{"model": "demo", "prompt": text}
}

func TestEveryClientRouteRefusesAMissingWrongOrUnderPrivilegedKey(t *testing.T) {
	t.Parallel()
	w := rig.Worker(t, sim.Config{Name: "a", Adapters: []string{"team/sql", "secret"}})
	r := rig.Serve(t, []*sim.Server{w}, "--admin-tokens", keyFile(t, tokenPerRole), "--tenants", keyFile(t, `tenants:
- {name: plain, keys: [<plain>], models: [demo, team/*]}
- {name: trusted, keys: [<trusted>], permissions: [pin, query, see-cache, set-priority]}`))
	before := len(w.Requests())
	expect := func(what string, reply rig.Reply, want int) {
		t.Helper()
		if reply.Status != want {
			t.Errorf("%s: got %v, want %d", what, reply, want)
		}
	}

	routes := []string{
		"POST /rerank", "POST /v2/rerank", "GET /v1/models", "GET /v1/models/demo", "GET /no/such/route",
		"GET /v1/responses/x", "DELETE /v1/responses/x", "POST /v1/responses/x/cancel", "GET /v1/responses/x/input_items",
	}
	for _, endpoint := range openai.Endpoints {
		routes = append(routes, "POST "+string(endpoint))
		body := anyEndpointBody(endpoint, "hello")
		expect(fmt.Sprint(endpoint, " for another's adapter"), r.Post(endpoint, body.With("model", "secret"), bearer("plain")...), 404)
		expect(fmt.Sprint(endpoint, " pinned"), r.Post(endpoint, body, bearer("plain", "x-kvrouter-worker", "a")...), 403)
		expect(fmt.Sprint(endpoint, " pinned as in Dynamo"), r.Post(endpoint, body, bearer("plain", "x-worker-instance-id", "1")...), 403)
		expect(fmt.Sprint(endpoint, " with a priority"), r.Post(endpoint, body, bearer("plain", "x-kvrouter-priority", "1")...), 403)
		for _, nvext := range []rig.Body{
			{"backend_instance_id": r.State("a").InstanceID}, {"decode_worker_id": 1}, {"prefill_worker_id": 1}, {"dp_rank": 0}, asQuery,
		} {
			expect(fmt.Sprint(endpoint, " with ", nvext), r.Post(endpoint, body.With("nvext", nvext), bearer("plain")...), 403)
		}
	}
	for _, route := range routes {
		method, path, _ := strings.Cut(route, " ")
		for _, headers := range [][]string{nil, bearer("wrong"), bearer("admin"), {"x-api-key", "wrong"}, {"x-tenant", "plain"}} {
			expect(fmt.Sprint(route, " with ", headers), r.Do(method, r.URL+path, rig.Chat("demo", "hello"), headers...), 401)
		}
	}
	if reached := w.Requests()[before:]; len(reached) > 0 {
		t.Errorf("a refused request reached the worker: %s", reached[0].Body)
	}

	chat := rig.Chat("team/sql", "hello")
	if reply := r.Served(openai.Chat, chat, "x-api-key", "plain"); reply.Predicted() != -1 {
		t.Error("a tenant without see-cache is told the prediction")
	}
	if reply := r.Served(openai.Chat, chat, bearer("trusted", "x-kvrouter-worker", "a", "x-kvrouter-priority", "1")...); reply.Predicted() != 0 {
		t.Error("a tenant with see-cache is not told the prediction")
	}
	r.Served(openai.Chat, chat.With("nvext", rig.Body{"annotations": []string{"query_instance_id"}}), bearer("trusted")...)

	for key, want := range map[string][]string{"plain": {"demo", "team/sql"}, "trusted": {"demo", "secret", "team/sql"}} {
		var got []string
		for _, match := range regexp.MustCompile(`"id":"([^"]*)"`).FindAllSubmatch(r.Do(http.MethodGet, r.URL+"/v1/models", nil, bearer(key)...).Body, -1) {
			got = append(got, string(match[1]))
		}
		if slices.Sort(got); !slices.Equal(got, want) {
			t.Errorf("%s is shown the models %v, want %v", key, got, want)
		}
	}
	for model, want := range map[string]int{"demo": 200, "secret": 404, "": 400} {
		query := rig.Body{"tenant": "plain", "model": model, "prompt": "hello"}
		expect("a scheduler's query for "+model, r.Do(http.MethodPost, r.AdminURL+"/v1/router/query", query, bearer("schedule")...), want)
	}
	expect("another's adapter by name", r.Do(http.MethodGet, r.URL+"/v1/models/secret", nil, bearer("plain")...), 404)
	if reply := r.Post(openai.Chat, rig.Chat("secrte", "hello"), bearer("plain")...); strings.Contains(string(reply.Body), "secret") {
		t.Errorf("a refusal names another's adapter: %v", reply)
	}
}

func TestTenantsWithTheSamePromptAndSaltGetNoOverlap(t *testing.T) {
	t.Parallel()
	w := rig.Worker(t, sim.Config{Name: "a"})
	r := rig.Serve(t, []*sim.Server{w}, "--tenant-header", "x-tenant", "--tenants", keyFile(t, `tenants:
- {name: first, keys: [<first>], permissions: [see-cache]}
- {name: second, keys: [<second>], permissions: [see-cache]}`))

	for seed, salt := range []rig.Body{{}, {"cache_salt": "same"}, {"nvext": rig.Body{"cache_salt": "same"}}} {
		body := rig.Chat("demo", rig.Prose(seed, 100))
		maps.Copy(body, salt)
		r.Served(openai.Chat, body, bearer("first")...)
		again := r.Served(openai.Chat, body, "x-tenant", "first")
		if again.Usage.Cached == 0 {
			t.Fatalf("with %v, a tenant misses its own cache", salt)
		}
		r.AwaitCached(body.AsQuery().With("tenant", "first"), "a", again.Usage.Cached)
		for _, tenant := range []string{"second", ""} {
			if cached := r.Cached(body.AsQuery().With("tenant", tenant)); len(cached) > 0 {
				t.Errorf("with %v, a query for the tenant %q sees %v", salt, tenant, cached)
			}
		}
		// Not even the salt that the engine got for the first tenant helps the second.
		stolen := rig.Chat("demo", rig.Prose(seed, 100)).With("cache_salt", r.Query(body.AsQuery().With("tenant", "first")).CacheSalt)
		for _, attempt := range []rig.Body{body, stolen} {
			if reply := r.Served(openai.Chat, attempt, bearer("second")...); reply.Usage.Cached != 0 || reply.Predicted() != 0 {
				t.Errorf("with %v, the second tenant had %d tokens cached and %d predicted", salt, reply.Usage.Cached, reply.Predicted())
			}
		}
	}

	for _, endpoint := range openai.Endpoints {
		if !endpoint.RunsModel() {
			continue
		}
		salts := map[string]bool{"": true, "same": true}
		for _, key := range []string{"first", "second"} {
			r.Served(endpoint, anyEndpointBody(endpoint, "hello").With("cache_salt", "same"), bearer(key)...)
			salt, _ := openai.String(openai.Member(lastRequestTo(t, w, endpoint).Body, "cache_salt"))
			if salts[salt] {
				t.Errorf("on %s, the engine got the salt %q for %s", endpoint, salt, key)
			}
			salts[salt] = true
		}
	}
}

func lastRequestTo(t *testing.T, w *sim.Server, endpoint openai.Endpoint) sim.Request {
	t.Helper()
	for _, request := range slices.Backward(w.Requests()) {
		if request.Path == string(endpoint) {
			return request
		}
	}
	t.Fatalf("the worker got no request to %s", endpoint)
	return sim.Request{}
}

func TestKeysRotateWithoutARestartAndKeepTheCacheAndTheLimit(t *testing.T) {
	t.Parallel()
	w := rig.Worker(t, sim.Config{})
	tenants, tokens := keyFile(t, "tenants: [{name: a, keys: [<old>], max_concurrency: 1}]"), keyFile(t, "tokens: [{role: read, keys: [<old>]}]")
	r := rig.Serve(t, []*sim.Server{w}, "--tenants", tenants, "--admin-tokens", tokens)
	body := rig.Chat("demo", rig.Prose(1, 100))
	statuses := func(key string) [2]int {
		return [2]int{
			r.Do(http.MethodGet, r.URL+"/v1/models", nil, bearer(key)...).Status,
			r.Do(http.MethodGet, r.AdminURL+"/v1/router/workers", nil, bearer(key)...).Status,
		}
	}

	release := w.Hold(0)
	defer release()
	held := make(chan rig.Reply, 1)
	go func() {
		reply, _ := r.Try(t.Context(), http.MethodPost, r.URL+string(openai.Chat), body, bearer("old")...)
		held <- reply
	}()
	rig.Eventually(t, "the request is at the worker", func() bool { return w.Open() == 1 })

	replaceKeyFile(t, tenants, "tenants: [{name: a, keys: [<new>], max_concurrency: 1}]")
	replaceKeyFile(t, tokens, "tokens: [{role: read, keys: [<new>]}]")
	rig.Eventually(t, "the new keys work", func() bool { return statuses("new") == [2]int{200, 200} })
	if got := statuses("old"); got != [2]int{401, 401} {
		t.Errorf("the old keys get %v", got)
	}
	if reply := r.Post(openai.Chat, body, bearer("new")...); reply.Status != http.StatusTooManyRequests || reply.Header.Get("Retry-After") == "" {
		t.Errorf("a request past the limit got %v", reply)
	}
	release()
	if reply := <-held; reply.Status != http.StatusOK {
		t.Errorf("the request that was in flight got %v", reply)
	}
	var reply rig.Reply
	rig.Eventually(t, "the tenant is under its limit", func() bool {
		reply = r.Post(openai.Chat, body, bearer("new")...)
		return reply.Status == http.StatusOK
	})
	if reply.Usage.Cached == 0 {
		t.Error("the new key lost the cache")
	}
}

func TestWorkerGetsItsOwnKeyAndNeverTheClients(t *testing.T) {
	t.Parallel()
	tenants := []string{"--tenant-header", "x-tenant", "--tenants", keyFile(t, "tenants: [{name: acme, keys: [<client-key>]}]")}
	for name, c := range map[string]struct {
		workerKey string
		flags     []string
		want      string
	}{
		"no keys are checked": {"", nil, "[Bearer client-key] [client-key] [acme]"},
		"tenants":             {"", tenants, "[] [] []"},
		"tenants and a key":   {"worker-key", append([]string{"--worker-key-file", keyFile(t, "worker-key\r\n")}, tenants...), "[Bearer worker-key] [] []"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := rig.Worker(t, sim.Config{APIKey: c.workerKey})
			r := rig.Serve(t, []*sim.Server{w}, c.flags...)
			r.Served(openai.Chat, rig.Chat("demo", "hello"), bearer("client-key", "x-api-key", "client-key", "x-tenant", "acme")...)
			header := lastRequestTo(t, w, openai.Chat).Header
			if got := fmt.Sprint(header["Authorization"], header["X-Api-Key"], header["X-Tenant"]); got != c.want {
				t.Errorf("the worker got %s, want %s", got, c.want)
			}
		})
	}
}

func TestRequestLogHasEachRequestAndNoPromptSaltOrKey(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "requests.jsonl")
	r := rig.Serve(t, rig.Workers(t, 1, sim.Config{}), "--request-log", path, "--tenants", keyFile(t, "tenants: [{name: acme, keys: [<private-key>]}]"))
	version := addAdapter(r, "sql", adapterFolder(t, "weights"))
	body := rig.Chat("sql", "private words "+rig.Prose(1, 100)).With("cache_salt", "private salt")
	effectiveSalt := r.Query(body.AsQuery().With("tenant", "acme")).CacheSalt

	r.Served(openai.Chat, body, bearer("private-key")...)
	streamed := r.Served(openai.Chat, body.With("stream", true).With("stream_options", rig.Body{"include_usage": true}), bearer("private-key")...)
	refused := r.Post(openai.Chat, body, bearer("private-but-wrong")...)
	r.Post(openai.Chat, `{"model":"demo","messages":[{"role":"user","content":"private words`, bearer("private-key")...)

	var text []byte
	rig.Eventually(t, "four lines are logged", func() bool {
		text, _ = os.ReadFile(path)
		return strings.Count(string(text), "\n") == 4
	})
	lines := map[any]map[string]any{}
	for line := range strings.Lines(string(text)) {
		var fields map[string]any
		if err := json.Unmarshal([]byte(line), &fields); err != nil {
			t.Fatal(err)
		}
		lines[fields["id"]] = fields
	}
	line := lines[streamed.Header.Get("X-Request-Id")]
	for field, want := range map[string]any{
		"tenant": "acme", "model": "sql", "base_model": "demo", "adapter_version": version.Digest, "worker": "a", "status": 200,
		"prompt_tokens": streamed.Usage.Prompt, "cached_tokens": streamed.Usage.Cached, "completion_tokens": 4,
	} {
		if fmt.Sprint(line[field]) != fmt.Sprint(want) {
			t.Errorf("%s is %v, want %v", field, line[field], want)
		}
	}
	if first, _ := line["first_token_seconds"].(float64); first <= 0 || first > line["duration_seconds"].(float64) {
		t.Errorf("the timings are wrong in %v", line)
	}
	if line := lines[refused.Header.Get("X-Request-Id")]; line["status"] != 401.0 || line["prompt_tokens"] != nil {
		t.Errorf("the refused request is logged as %v", line)
	}
	for where, text := range map[string]string{
		"the request log": string(text), "the log": rig.Text(r.Logs.All()), "the metrics": r.Metrics(),
		"the explanation": string(r.Do(http.MethodGet, r.AdminURL+"/v1/router/requests/"+streamed.Header.Get("X-Request-Id"), nil).Body),
	} {
		if strings.Contains(text, "private") || strings.Contains(text, effectiveSalt) {
			t.Errorf("%s holds a prompt, a salt or a key", where)
		}
	}
}
