package discovery

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"
)

const (
	dnsInterval = 2 * time.Second
	dnsTimeout  = 10 * time.Second
)

func openDNS(address, keys string) (func(context.Context, report), error) {
	name, port, ok := splitHostPort(address)
	if !ok || strings.ContainsAny(name, "/@ ") {
		return nil, errors.New("write dns://NAME:PORT, with the port that the engines listen on")
	}
	var server string
	specs, err := parseTemplate(keys, map[string]*string{"resolver": &server})
	if err != nil {
		return nil, err
	}
	// Without StrictErrors, a search domain that times out would look like a name that is gone.
	resolver := &net.Resolver{PreferGo: server != "", StrictErrors: true}
	if server != "" {
		if _, _, ok := splitHostPort(server); !ok {
			return nil, fmt.Errorf("resolver=%s is not a DNS server's address; write HOST:PORT", server)
		}
		resolver.Dial = func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, server)
		}
	}
	return func(ctx context.Context, report report) {
		repeat(ctx, dnsInterval, func() {
			addresses, err := lookUp(ctx, resolver, name)
			var list []endpoint
			for _, address := range addresses {
				list = append(list, endpoint{spec: specs.at(address.Unmap().String(), port, "")})
			}
			report(list, err)
		})
	}, nil
}

// lookUp takes IPv6 addresses only where there are no others, since a host with both would be two workers.
func lookUp(ctx context.Context, resolver *net.Resolver, name string) ([]netip.Addr, error) {
	ctx, cancel := context.WithTimeout(ctx, dnsTimeout)
	defer cancel()
	for _, family := range []string{"ip4", "ip6"} {
		addresses, err := resolver.LookupNetIP(ctx, family, name)
		failure, fromDNS := errors.AsType[*net.DNSError](err)
		switch {
		case err == nil:
			slices.SortFunc(addresses, netip.Addr.Compare)
			return addresses, nil
		case fromDNS && !failure.IsNotFound:
			// The whole error names the system's server, even where another was asked.
			return nil, fmt.Errorf("the lookup failed: %s", failure.Err)
		}
	}
	return nil, nil
}
