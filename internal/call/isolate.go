package call

import (
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/kvrouter/kvrouter/internal/access"
)

// conversationHeaders are those in which some engine takes the name of a conversation.
var conversationHeaders = []string{"X-Session-Id", "X-Session-Affinity", "X-Multi-Turn-Session-Id", "X-Correlation-Id", "X-Sgl-Routing-Key"}

// isolate leaves nothing in a tenant's request that could name another tenant's media, request or
// conversation, or another worker. All that follows, from tokenizing to dispatch, sees only the result.
func (c *Call) isolate(request *Request) error {
	body := request.Body
	if c.tenant == nil || body == nil {
		return nil
	}
	if err := body.ScopeNames(c.tenant.Scope); err != nil {
		return err
	}
	if c.caller != Client { // a scheduler pairs workers itself
		return nil
	}
	c.sent, request.Header = body.Body, isolateHeader(request.Header, c.tenant)
	return body.RefusePeers()
}

func isolateHeader(sent http.Header, tenant *access.Tenant) http.Header {
	header := maps.Clone(sent)
	for name, values := range sent {
		switch {
		case name == "X-Override-Priority": // a permission decides
		case strings.HasPrefix(name, "X-Override-"), name == "X-Sgl-Supernode-Peer", name == "X-Data-Parallel-Rank":
			delete(header, name)
		case slices.Contains(conversationHeaders, name):
			delete(header, name)
			if values[0] != "" {
				header.Set(name, tenant.Scope(values[0]))
			}
		}
	}
	return header
}
