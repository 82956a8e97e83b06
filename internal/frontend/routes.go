package frontend

import (
	"fmt"
	"net/http"
	"path"
	"regexp"
	"strings"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
)

// Routes has the endpoint at each path. It is a closed list, and a path must match it exactly,
// so that an engine's admin routes cannot be reached through the router.
type Routes map[string]openai.Endpoint

// plainPath matches a path that every server reads alike, unless it has a segment of dots.
var plainPath = regexp.MustCompile(`^(/[A-Za-z0-9_~:.-]+)+$`)

// NewRoutes returns the router's own routes, and those that the operator passes on.
func NewRoutes(passed []string) (Routes, error) {
	routes := Routes(openai.Routes())
	for _, route := range passed {
		route = strings.TrimSpace(route)
		switch {
		case routes[route] != "":
		case engine.IsAdminRoute(route):
			return nil, fmt.Errorf("%q is an admin route of an engine, and those stay closed; call it on the engine itself", route)
		case !plainPath.MatchString(route) || path.Clean(route) != route:
			return nil, fmt.Errorf("%q is not a plain path; give one whole path such as /v2/embed, with no wildcard, escape or last slash", route)
		case isAnsweredHere(strings.ToLower(route)):
			return nil, fmt.Errorf("the router answers %q itself", route)
		default:
			routes[route] = openai.Endpoint(route)
		}
	}
	return routes, nil
}

func isAnsweredHere(route string) bool {
	return route == "/health" || route == "/v1/models" || strings.HasPrefix(route, "/v1/models/") || strings.HasPrefix(route, "/v1/responses/")
}

func (x *exchange) route() error {
	x.call.JoinTrace(x.client.Header)
	path, method := x.client.URL.Path, x.client.Method
	reads := method == http.MethodGet || method == http.MethodHead
	if path == "/health" && reads {
		return x.health()
	}
	tenant, err := x.server.Gate.Tenants.Authenticate(x.client.Header)
	if err != nil {
		return err
	}
	x.call.SetTenant(tenant)
	x.shares, x.follower = x.server.newShares(tenant), x.server.followers.places.NewShare(tenant.Name(), tenant.Weight())
	switch {
	case x.endpoint != "" && method == http.MethodPost, method == http.MethodGet && x.endpoint.IsPassed():
		return x.serveInference()
	case x.endpoint.IsPassed():
		x.writer.Header().Set("Allow", "GET, POST")
		return apierror.New(apierror.WrongMethod, "method_not_allowed", "%s takes GET or POST", path)
	case x.endpoint != "":
		x.writer.Header().Set("Allow", http.MethodPost)
		return apierror.New(apierror.WrongMethod, "method_not_allowed", "%s takes POST", path)
	case !reads && (path == "/v1/models" || path == "/health"):
		x.writer.Header().Set("Allow", "GET, HEAD")
		return apierror.New(apierror.WrongMethod, "method_not_allowed", "%s takes GET", path)
	case reads && (path == "/v1/models" || strings.HasPrefix(path, "/v1/models/")):
		return x.models(strings.TrimPrefix(strings.TrimPrefix(path, "/v1/models"), "/"))
	case strings.HasPrefix(path, "/v1/responses/"):
		return x.storedResponse(strings.TrimPrefix(path, "/v1/responses/"))
	}
	return x.noRoute()
}

func (x *exchange) noRoute() error {
	path := x.client.URL.Path
	return apierror.New(apierror.NotFound, "unknown_route", "there is no route %s %.200q; %s", x.client.Method, path, x.server.Routes.advise(path))
}

// advise says what a client that asked for an unknown path has probably got wrong.
func (r Routes) advise(asked string) string {
	exists := func(route string) bool { return r[route] != "" || isAnsweredHere(route) }
	cleaned := path.Clean("/" + strings.ToLower(asked))
	withoutVersion := strings.TrimPrefix(cleaned, "/v1")
	switch {
	case strings.HasPrefix(asked, "/v1/responses/"):
		return "a stored response takes GET, DELETE, GET /input_items and POST /cancel"
	case exists(cleaned):
		return fmt.Sprintf("it is spelled %.200s", cleaned)
	case exists("/v1" + cleaned):
		return "a client's base URL should end in /v1"
	case exists(withoutVersion):
		return fmt.Sprintf("it is %.200s, so this client's base URL should not end in /v1", withoutVersion)
	case engine.IsAdminRoute(cleaned):
		return "the engines' admin routes are closed, and the router's own are on its admin port"
	case strings.HasPrefix(cleaned, "/v1/router/") || strings.HasPrefix(cleaned, "/v1/loras") || cleaned == "/":
		return "this is the port for OpenAI and Anthropic clients, and the admin API and status page are on the admin port"
	}
	// A base URL that is a whole route, or that has a gateway's prefix.
	for route := range r {
		if rest, found := strings.CutPrefix(cleaned, route); found && (exists(rest) || exists("/v1"+rest)) {
			return "a client's base URL should not hold the route itself"
		}
	}
	if at := strings.LastIndex(cleaned, "/v1/"); at > 0 && exists(cleaned[at:]) {
		return fmt.Sprintf("it is %.200s, with nothing in front", cleaned[at:])
	}
	return "if the engines serve it, the router's --pass-route opens it"
}

func (x *exchange) health() error {
	ready, state := x.server.Gate.Router.Ready()
	if !ready {
		return apierror.New(apierror.Unavailable, "not_ready", "the router is not ready")
	}
	// The details name models, which only the admin port may show.
	state, _, _ = strings.Cut(state, ":")
	x.answer(http.StatusOK, "application/json", []byte(`{"status":"`+state+`"}`))
	return nil
}
