package fleet

import (
	"errors"
	"net/url"
	"slices"
	"strings"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"
)

// parseServers returns the scheme and the address of each URL in a list, without any password or token.
func parseServers(urls string) (schemes, addresses []string) {
	for server := range strings.SplitSeq(urls, ",") {
		scheme, address, hasScheme := strings.Cut(strings.TrimSpace(server), "://")
		if !hasScheme {
			scheme, address = "nats", scheme
		}
		schemes, addresses = append(schemes, strings.ToLower(scheme)), append(addresses, address[strings.LastIndex(address, "@")+1:])
	}
	return schemes, addresses
}

// warnOfUnknownSchemes does not refuse them, because the client takes any for nats://, and that may work.
func warnOfUnknownSchemes(urls string, log *zap.Logger) {
	schemes, addresses := parseServers(urls)
	for i, scheme := range schemes {
		if !slices.Contains([]string{"nats", "tls", "ws", "wss"}, scheme) {
			log.Warn("a NATS URL should start with nats://, tls://, ws:// or wss://; this one is taken as nats://", zap.String("server", addresses[i]))
		}
	}
}

// withoutURL replaces an error that quotes a URL, and with it any password.
func withoutURL(err error) error {
	if _, quotes := errors.AsType[*url.Error](err); quotes {
		return errors.New("a URL is malformed; write nats://HOST:PORT, and percent-encode the punctuation in a password")
	}
	return err
}

func (c *Conn) complainUnreachable(err error) {
	if errors.Is(err, nats.ErrNoServers) {
		return // it names no cause, and would silence the next try's error, which does
	}
	_, addresses := parseServers(c.config.URL)
	c.complain("NATS cannot be reached; still trying", err, zap.Strings("servers", addresses))
}
