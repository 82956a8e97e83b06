package call

import (
	"cmp"
	"net/http"
	"net/url"
	"strconv"

	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/access/quota"
	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/call/resume"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
)

// The request headers of our own, in canonical form.
const (
	RequestIDHeader     = "X-Request-Id"
	WorkerHeader        = "X-Kvrouter-Worker"
	PrefillWorkerHeader = "X-Kvrouter-Prefill-Worker"
	priorityHeader      = "X-Kvrouter-Priority"
	sessionHeader       = "X-Session-Id"
)

// How many of a request's best candidates are kept in its record, or reported to a scheduler.
var candidates = [...]int{Client: 8, Scheduler: 32, Doctor: 0}

// Request is what a door has read.
type Request struct {
	// Exactly one of these holds the prompt. After End, another request may get Body's memory, so what lasts longer needs a copy.
	Body     *openai.Request
	TokenIDs []uint32

	Header http.Header // may be nil
	URL    *url.URL    // its path and query go to the worker; nil for the body's own endpoint
	Via    *Via        // nil unless it came through a gateway

	// Budget pays for what is kept of a long stream, so that it can be resumed. With nil, it is not.
	Budget resume.Budget
	// PayForPlan is given the memory of the request's tokens, and may refuse it. With nil, they are free.
	PayForPlan func(bytes int64) error

	Model, Salt string   // these overrule the body's
	Workers     []string // ids to choose from; empty for all
}

// SetTenant says whose request it is. Without it, or with nil, there are no tenants' rules.
func (c *Call) SetTenant(tenant *access.Tenant) {
	c.tenant, c.record.Tenant = tenant, tenant.Name()
	if limit := tenant.RateLimit(); c.caller == Client && limit != (quota.Amount{}) {
		c.meter.charge = charge{ledger: c.gate.Ledger, tenant: tenant.Name(), limit: limit}
	}
}

// Tenant is whose request it is, or nil.
func (c *Call) Tenant() *access.Tenant { return c.tenant }

// Enter counts a client's request against its tenant's limit until End. A door calls it before it reads the body.
func (c *Call) Enter() (err error) {
	if err := c.meter.charge.check(); err != nil {
		return err
	}
	c.leave, err = c.tenant.Enter()
	return err
}

// Admit applies the tenant's permissions and salt to a request, and changes its body to hold only the tenant's own names.
func (c *Call) Admit(request Request) error {
	if err := c.isolate(&request); err != nil {
		return err
	}
	body := cmp.Or(request.Body, &openai.Request{})
	c.request = request
	c.routed = router.Request{
		Model: cmp.Or(request.Model, body.Model), Salt: c.tenant.Salt(cmp.Or(request.Salt, body.Salt)),
		Body: request.Body, TokenIDs: request.TokenIDs, Workers: request.Workers, Tenant: c.tenant.Name(), Weight: c.tenant.Weight(),
		Priority: body.Priority, Candidates: candidates[c.caller],
	}
	if request.Via != nil {
		c.routed.Subset = request.Via.subset
	}
	if err := readPins(&c.routed, request.Header, body); err != nil {
		return err
	}
	cacheKey, _ := openai.String(body.Field("prompt_cache_key"))
	c.routed.Session = cmp.Or(request.Header.Get(sessionHeader), cacheKey)
	if text := request.Header.Get(priorityHeader); text != "" {
		priority, err := strconv.ParseInt(text, 10, 32)
		if err != nil {
			return apierror.Invalid("", "the header x-kvrouter-priority must be a whole number")
		}
		c.routed.Priority = int(priority)
	}
	if err := c.checkPermissions(); err != nil {
		return err
	}
	switch model := c.routed.Model; {
	case model == "" && c.tenant != nil && c.caller == Client:
		return apierror.Invalid("model", "model is required")
	case model == "" && !c.tenant.MayUse(model):
		return apierror.Invalid("model", "model is required for a tenant that may use only some models")
	case !c.tenant.MayUse(model):
		return router.ModelNotFound(model)
	case body.Endpoint == openai.Responses:
		return c.followPreviousResponse()
	}
	return nil
}

// AdmitLoad admits a request with no prompt, whose attempt loads an adapter.
func (c *Call) AdmitLoad(version lora.Version) (err error) {
	c.plan, err = c.gate.Router.PlanLoad(version)
	return err
}

func (c *Call) checkPermissions() error {
	if c.caller != Client {
		return nil
	}
	for _, need := range []struct {
		used       bool
		permission access.Permission
	}{{c.routed.IsPinned(), access.Pin}, {c.request.Body.QueryOnly, access.Query}, {c.routed.Priority > 0, access.SetPriority}} {
		if need.used && !c.tenant.May(need.permission) {
			return apierror.New(apierror.Forbidden, "permission_denied", "this request needs the permission %q", need.permission)
		}
	}
	return nil
}
