package frontend

import (
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"strings"

	"github.com/rs/cors"

	"github.com/kvrouter/kvrouter/internal/call"
)

// exposedHeaders are those that a page's script may read.
var exposedHeaders = []string{
	call.RequestIDHeader, anthropicIDHeader, call.WorkerHeader, cachedHeader, "Retry-After", "Retry-After-Ms", "X-Should-Retry", "WWW-Authenticate",
	"X-Ratelimit-Limit-Requests", "X-Ratelimit-Remaining-Requests", "X-Ratelimit-Reset-Requests",
	"X-Ratelimit-Limit-Tokens", "X-Ratelimit-Remaining-Tokens", "X-Ratelimit-Reset-Tokens",
}

// NewCORS returns the rules under which pages of these origins may call the port, or nil if there are none.
func NewCORS(origins []string) (*cors.Cors, error) {
	if len(origins) == 0 {
		return nil, nil
	}
	options := cors.Options{
		AllowedMethods: []string{http.MethodGet, http.MethodHead, http.MethodPost, http.MethodDelete},
		AllowedHeaders: []string{"*"}, // the SDKs send a dozen of their own
		ExposedHeaders: exposedHeaders, MaxAge: 600, AllowPrivateNetwork: true,
	}
	for _, text := range origins {
		origin, ok := canonicalOrigin(strings.TrimSpace(text))
		if !ok {
			return nil, fmt.Errorf("%q is not an origin; give a scheme and a host with no path, "+
				"as in https://app.example.com or https://*.example.com, or * for any", text)
		}
		options.AllowedOrigins = append(options.AllowedOrigins, origin)
	}
	return cors.New(options), nil
}

// canonicalOrigin spells an origin as browsers send it.
func canonicalOrigin(text string) (origin string, ok bool) {
	if text == "*" {
		return text, true
	}
	u, err := url.Parse(strings.TrimSuffix(text, "/"))
	if err != nil || u.Scheme == "" || u.Host == "" || u.User != nil || u.Path+u.RawQuery+u.Fragment != "" {
		return "", false
	}
	usualPort := map[string]string{"http": ":80", "https": ":443"}[u.Scheme]
	return u.Scheme + "://" + strings.TrimSuffix(u.Host, usualPort), !strings.Contains(strings.TrimPrefix(u.Host, "*."), "*")
}

// overruleCORS takes a worker's own rules out of its headers. vLLM's allow every origin.
func overruleCORS(worker, own http.Header) {
	maps.DeleteFunc(worker, func(name string, _ []string) bool { return strings.HasPrefix(name, "Access-Control-") })
	if varies := worker["Vary"]; varies != nil {
		worker["Vary"] = append(varies, own["Vary"]...)
	}
}
