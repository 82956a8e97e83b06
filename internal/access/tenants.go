package access

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"unicode"
	"unicode/utf8"

	"go.uber.org/zap"
	"go.yaml.in/yaml/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/yamlfile"
)

const (
	maxNameBytes = 128
	// A comma is out because a proxy may join its own header and the client's with one.
	nameRule = "a tenant's name is 1 to 128 bytes of printable text without a comma"
)

// Tenants tells whose a request is. A nil *Tenants admits everyone, as the nil *Tenant.
type Tenants struct {
	file          *watched[roster] // nil if the trusted header alone names tenants
	trustedHeader string
	inFlight      inFlight
}

// roster is one version of the tenants file.
type roster struct {
	byName map[string]*Tenant
	byKey  keyring[*Tenant]
}

// LoadTenants reads a tenants file. If trustedHeader is set, a gateway in front may name the tenant in that header;
// without a file, every name is then a tenant with all models, no limit and no permission. It returns nil if both
// are empty.
func LoadTenants(path, trustedHeader string, log *zap.Logger) (*Tenants, error) {
	if path == "" && trustedHeader == "" {
		return nil, nil
	}
	if trustedHeader != "" && !httpguts.ValidHeaderFieldName(trustedHeader) {
		return nil, fmt.Errorf("the tenant header %q is not a valid header name", trustedHeader)
	}
	tenants := &Tenants{trustedHeader: http.CanonicalHeaderKey(trustedHeader), inFlight: inFlight{counts: map[string]int{}}}
	if path != "" {
		parse := func(contents [][]byte) (*roster, error) {
			if warning := yamlfile.Warning(contents[0]); warning != "" && log != nil {
				log.Warn(warning, zap.String("file", path))
			}
			return tenants.parse(contents)
		}
		var err error
		if tenants.file, err = watch("tenants file", log, parse, path); err != nil {
			return nil, err
		}
	}
	return tenants, nil
}

// Authenticate returns the tenant that the trusted header names, or else the holder of the request's key.
func (t *Tenants) Authenticate(header http.Header) (*Tenant, error) {
	if t == nil {
		return nil, nil
	}
	if names := header[t.trustedHeader]; len(names) > 0 {
		if len(names) > 1 || !isTenantName(names[0]) {
			return nil, apierror.New(apierror.Unauthenticated, "invalid_tenant", "the %s header must name one tenant: %s", t.trustedHeader, nameRule)
		}
		if tenant := t.lookup(names[0]); tenant != nil {
			return tenant, nil
		}
		return nil, apierror.New(apierror.Forbidden, "unknown_tenant", "the %s header names no known tenant", t.trustedHeader)
	}
	if t.file == nil {
		return nil, apierror.New(apierror.Unauthenticated, "missing_tenant", "the request names no tenant; it must come through the gateway")
	}
	return t.holder(credentials(header.Get("Authorization"), "Bearer"), strings.TrimSpace(header.Get("X-Api-Key")))
}

// holder tries both keys, because Anthropic's clients may fill both headers, and one with a placeholder.
func (t *Tenants) holder(bearer, apiKey string) (*Tenant, error) {
	if bearer == "" && apiKey == "" {
		return nil, apierror.New(apierror.Unauthenticated, "missing_api_key", `send an API key, as "Authorization: Bearer KEY" or "x-api-key: KEY"`)
	}
	ring := t.file.current().byKey
	for _, key := range [...]string{bearer, apiKey} {
		if tenant, found := ring.find(key); found {
			return tenant, nil
		}
	}
	return nil, apierror.New(apierror.Unauthenticated, "invalid_api_key", "the API key is not valid")
}

// Named returns the tenant that an admin call asks for, or nil for an empty name.
func (t *Tenants) Named(name string) (*Tenant, error) {
	if t == nil || name == "" {
		return nil, nil
	}
	if !isTenantName(name) {
		return nil, apierror.New(apierror.NotFound, "unknown_tenant", "there is no such tenant: %s", nameRule)
	}
	if tenant := t.lookup(name); tenant != nil {
		return tenant, nil
	}
	return nil, apierror.New(apierror.NotFound, "unknown_tenant", "there is no tenant %q", name)
}

// Strip removes the client's credentials and the trusted header from headers that are bound for a worker.
// A nil *Tenants removes nothing, so that the engine can check the client's key itself.
func (t *Tenants) Strip(header http.Header) {
	if t == nil {
		return
	}
	for _, name := range [...]string{"Authorization", "X-Api-Key", "Api-Key", "Cookie", t.trustedHeader} {
		delete(header, name)
	}
}

func (t *Tenants) lookup(name string) *Tenant {
	if t.file == nil {
		return &Tenant{entry: tenantEntry{Name: name}, inFlight: &t.inFlight}
	}
	return t.file.current().byName[name]
}

func isTenantName(name string) bool {
	return name != "" && len(name) <= maxNameBytes && utf8.ValidString(name) &&
		!strings.ContainsFunc(name, func(r rune) bool { return r == ',' || !unicode.IsPrint(r) })
}

// tenantEntry is a tenant as the file has it.
type tenantEntry struct {
	Position       yamlfile.Position `yaml:",inline"`
	Name           string            `yaml:"name"`
	Keys           []yaml.Node       `yaml:"keys"`
	Models         []pattern         `yaml:"models"` // nil for all
	MaxConcurrency *int              `yaml:"max_concurrency"`
	Permissions    []Permission      `yaml:"permissions"`

	Weight            *float64 `yaml:"weight"`
	RequestsPerMinute *int     `yaml:"requests_per_minute"`
	TokensPerMinute   *int     `yaml:"tokens_per_minute"`
}

func (e *tenantEntry) check() error {
	switch {
	case e.Name == "":
		return e.Position.Errorf("name", `this tenant has no "name"`)
	case !isTenantName(e.Name):
		return e.Position.Errorf("name", "%+.140q: %s", e.Name, nameRule)
	case e.Weight != nil && !(*e.Weight >= 0.001 && *e.Weight <= 1e6):
		return e.Position.Errorf("weight", `"weight" must be from 0.001 to 1000000`)
	}
	for key, limit := range map[string]*int{
		"max_concurrency": e.MaxConcurrency, "requests_per_minute": e.RequestsPerMinute, "tokens_per_minute": e.TokensPerMinute,
	} {
		if limit != nil && *limit < 1 {
			return e.Position.Errorf(key, "%q must be at least 1; for no limit, leave it out", key)
		}
	}
	return nil
}

func (t *Tenants) parse(contents [][]byte) (*roster, error) {
	var file struct {
		Version yamlfile.Format1 `yaml:"version"`
		Tenants []tenantEntry    `yaml:"tenants"`
	}
	if err := yamlfile.Unmarshal(contents[0], &file); err != nil {
		return nil, err
	}
	if file.Tenants == nil {
		return nil, errors.New(`the file is empty, or "tenants" is missing; to admit nobody, write "tenants: []"`)
	}
	parsed := &roster{byName: map[string]*Tenant{}, byKey: keyring[*Tenant]{}}
	for _, entry := range file.Tenants {
		if parsed.byName[entry.Name] != nil {
			return nil, entry.Position.Errorf("name", "there is already a tenant %q", entry.Name)
		}
		tenant := &Tenant{entry: entry, inFlight: &t.inFlight}
		if err := cmp.Or(entry.check(), parsed.byKey.add(entry.Keys, tenant)); err != nil {
			return nil, err
		}
		parsed.byName[entry.Name] = tenant
	}
	return parsed, nil
}
