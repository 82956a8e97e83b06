// Package dashboard serves the status page: a few embedded files, and the state that they poll.
//
// The page writes every name as text, and its policy allows nothing from elsewhere and
// nothing inline. The handlers are safe for concurrent use, and leave access to their caller.
package dashboard

import (
	"embed"
	"encoding/json"
	"net/http"
	"path"
	"time"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/explain"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/router"
)

//go:embed page
var page embed.FS

const securityPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// Dashboard is the status page of one replica.
type Dashboard struct {
	Router  *router.Router
	Catalog *lora.Catalog
	Aliases *lora.Aliases
	History *explain.History
	API     pb.RouterServer
	Usage   func() []call.UsageRow // the largest first
	Policy  string
}

// Routes returns the page's handlers, by their patterns for an http.ServeMux.
func (d Dashboard) Routes() map[string]http.Handler {
	routes := map[string]http.Handler{
		"GET /{$}": file("index.html"),
		"GET /status/state.json": serve("application/json", func(request *http.Request) ([]byte, error) {
			s, err := d.state(request.Context(), time.Now(), request.URL.Query())
			if err != nil {
				return nil, err
			}
			return json.Marshal(s)
		}),
	}
	files, _ := page.ReadDir("page") // it is embedded
	for _, f := range files {
		if f.Name() != "index.html" {
			routes["GET /status/"+f.Name()] = file(f.Name())
		}
	}
	return routes
}

// The host's own table of types, which package mime reads, may be wrong about scripts.
var contentTypes = map[string]string{
	".html": "text/html; charset=utf-8", ".css": "text/css; charset=utf-8", ".js": "text/javascript; charset=utf-8", ".svg": "image/svg+xml",
}

func file(name string) http.Handler {
	return serve(contentTypes[path.Ext(name)], func(*http.Request) ([]byte, error) { return page.ReadFile("page/" + name) })
}

func serve(contentType string, content func(*http.Request) ([]byte, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		body, err := content(request)
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		header := w.Header()
		header.Set("Content-Type", contentType)
		header.Set("Content-Security-Policy", securityPolicy)
		header.Set("X-Content-Type-Options", "nosniff")
		header.Set("Referrer-Policy", "no-referrer")
		header.Set("Cache-Control", "no-store")
		_, _ = w.Write(body) // nothing is left to do for a client that has gone
	})
}
