package lora

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strings"
)

// ErrUnknown says that no resolver knows a name.
var ErrUnknown = errors.New("no resolver knows this name")

// Location is where a resolver found an adapter. It is also the reply of an HTTP resolver.
type Location struct {
	URI       string `json:"uri"`
	BaseModel string `json:"base_model"` // may be empty
}

// Resolver finds adapters that nobody registered.
type Resolver interface {
	// Find is given only names that pass CheckName. It fails with ErrUnknown if it does not know one.
	Find(ctx context.Context, name string) (Location, error)
	// String names the resolver in errors, without its secrets.
	String() string
}

// ParseResolvers makes one resolver of each spec: a folder, s3://BUCKET/PREFIX, or an http(s) URL.
func ParseResolvers(specs []string, sources *Sources) ([]Resolver, error) {
	resolvers := make([]Resolver, len(specs))
	for i, spec := range specs {
		var err error
		if resolvers[i], err = parseResolver(strings.TrimSpace(spec), sources); err != nil {
			return nil, fmt.Errorf("adapter resolver %d: %w", i+1, err)
		}
	}
	return resolvers, nil
}

var hostAndPort = regexp.MustCompile(`^[^/]+:\d+(/|$)`)

func parseResolver(spec string, sources *Sources) (Resolver, error) {
	scheme, _, isURI := strings.Cut(spec, "://")
	switch scheme = strings.ToLower(scheme); {
	case spec == "":
		return nil, errors.New("it is empty; give a folder, s3://BUCKET/PREFIX or an http(s) URL")
	case hostAndPort.MatchString(spec):
		return nil, errors.New("it has a port but no scheme; write http:// before it, or ./ if it is a folder")
	case !isURI:
		uri, err := FileURI(spec)
		if err != nil {
			return nil, err
		}
		return parseResolver(uri, sources)
	case scheme == "http" || scheme == "https":
		return newHTTPResolver(spec)
	case scheme != "file" && scheme != "s3":
		return nil, fmt.Errorf("%s:// is not supported; give a folder, s3://BUCKET/PREFIX or an http(s) URL", scheme)
	}
	place, err := sources.locate(spec)
	if local, ok := place.(localFolder); ok {
		_, err = local.list(context.Background()) // refuses a file, and a folder outside the roots
	}
	return prefixResolver{prefix: strings.TrimSuffix(spec, "/"), sources: sources}, err
}

// prefixResolver looks for PREFIX/NAME.
type prefixResolver struct {
	prefix  string
	sources *Sources
}

func (r prefixResolver) String() string { return r.prefix }

func (r prefixResolver) Find(ctx context.Context, name string) (Location, error) {
	found, err := r.sources.list(ctx, r.prefix+"/"+name)
	if errors.Is(err, errNotAFolder) || (err == nil && len(found.objects) == 0) {
		err = ErrUnknown
	}
	return Location{URI: found.uri}, err
}

// httpResolver asks the user's own service: GET URL?name=NAME answers a Location, or 404.
type httpResolver struct {
	endpoint url.URL
	client   *http.Client
}

const maxReplyBytes = 64 << 10

func newHTTPResolver(spec string) (Resolver, error) {
	endpoint, err := url.Parse(spec)
	if err != nil || endpoint.Hostname() == "" {
		return nil, errors.New("its URL is not valid; write http://HOST:PORT/PATH")
	}
	client := &http.Client{CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	return httpResolver{endpoint: *endpoint, client: client}, nil
}

func (r httpResolver) String() string {
	return r.endpoint.Scheme + "://" + r.endpoint.Host + r.endpoint.Path
}

func (r httpResolver) Find(ctx context.Context, name string) (Location, error) {
	query := r.endpoint.Query()
	query.Set("name", name)
	r.endpoint.RawQuery = query.Encode()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, r.endpoint.String(), http.NoBody)
	if err != nil {
		return Location{}, err
	}
	response, err := r.client.Do(request)
	if failed, ok := errors.AsType[*url.Error](err); ok {
		err = failed.Err // the outer error repeats the URL, which may hold a token
	}
	if err != nil {
		return Location{}, err
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(io.LimitReader(response.Body, maxReplyBytes))
	var location Location
	switch {
	case response.StatusCode == http.StatusNotFound:
		return Location{}, ErrUnknown
	case response.StatusCode != http.StatusOK:
		return Location{}, fmt.Errorf("it answered with status %d", response.StatusCode)
	case err != nil:
		return Location{}, err
	case json.Unmarshal(reply, &location) != nil || location.URI == "":
		return Location{}, errors.New(`its reply is not {"uri": "..."}`)
	}
	return location, nil
}
