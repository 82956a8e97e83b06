package app

import (
	"fmt"
	"net"

	"github.com/kvrouter/kvrouter/internal/access"
)

// loadAccess reads the files of keys, and refuses to open a port that nothing would guard.
func (r *Router) loadAccess() (err error) {
	o := &r.options
	if r.tenants, err = access.LoadTenants(o.Tenants, o.TenantHeader, r.log); err != nil {
		return flagError("tenants", err)
	}
	if r.tokens, err = access.LoadTokens(o.AdminTokens, r.log); err != nil {
		return flagError("admin-tokens", err)
	}
	if r.tls, err = access.ServerTLS(o.TLSCert, o.TLSKey, r.log); err != nil {
		return flagError("tls-cert", err)
	}
	for _, port := range []struct{ flag, address string }{{"admin", o.Admin}, {"grpc", o.GRPC}} {
		if isExposed(port.address) && r.tokens == nil && !o.InsecureAdmin {
			return fmt.Errorf("--%s %s is not on loopback, and anyone who reaches it could load adapters and drain workers; "+
				"set --admin-tokens, or allow it with --insecure-admin", port.flag, port.address)
		}
	}
	if o.NATSListen != "" && isExposed(o.NATSListen) && r.natsToken == nil && !o.InsecureNATS {
		return fmt.Errorf("--nats-listen %s is not on loopback, and anyone who reaches it could register a worker and be sent prompts; "+
			"set --nats-token-file, or allow it with --insecure-nats", o.NATSListen)
	}
	return nil
}

// isExposed leaves a malformed address for the listener to refuse.
func isExposed(address string) bool {
	host, _, err := net.SplitHostPort(address)
	return err == nil && host != "localhost" && !net.ParseIP(host).IsLoopback()
}
