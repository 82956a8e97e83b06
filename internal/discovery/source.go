// Package discovery decides which workers a router runs agents for: those in its settings, those that
// a file, DNS or Kubernetes lists, and those added through the admin API.
//
// Each Source reports whole lists. The roster, which is pure, merges them and holds the rules for outages and
// empty answers. A Follower starts and stops agents to match it, and is safe for concurrent use.
package discovery

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/kvrouter/kvrouter/internal/worker"
)

// condition is what a source says of an endpoint's state, from best to worst.
type condition uint8

const (
	ready condition = iota
	unready
	terminating
)

type endpoint struct {
	spec      worker.Spec
	condition condition
}

// report takes a source's whole list, or why it has none. With both, the list is the best that is known.
type report func([]endpoint, error)

// Source is a place that lists workers.
type Source struct {
	// Name is its URL, without keys.
	Name   string
	follow func(context.Context, report) // returns when the context ends
}

// ParseSource reads file:///PATH, dns://NAME:PORT[,key=value...] or k8s://NAMESPACE/SERVICE[:PORT][,key=value...].
// It fails for a fault that only the operator can mend, and not for a source that is away.
func ParseSource(text string) (source Source, err error) {
	text = strings.TrimSpace(text)
	scheme, rest, _ := strings.Cut(text, "://")
	address, keys, _ := strings.Cut(rest, ",")
	source.Name = scheme + "://" + strings.TrimSpace(address)
	switch scheme {
	case "file":
		source.Name = text
		source.follow, err = openFile(rest)
	case "dns":
		source.follow, err = openDNS(strings.TrimSpace(address), keys)
	case "k8s":
		source.follow, err = openKubernetes(strings.TrimSpace(address), keys)
	default:
		return source, fmt.Errorf("%q is not a source; write file:///PATH, dns://NAME:PORT or k8s://NAMESPACE/SERVICE", text)
	}
	if err != nil {
		return source, fmt.Errorf("%s: %w", source.Name, err)
	}
	return source, nil
}

// template makes the specs of a source that lists only addresses.
type template struct {
	scheme string
	spec   worker.Spec
}

// parseTemplate reads a worker spec's keys and scheme=. It stores the values of a source's own keys through own.
func parseTemplate(keys string, own map[string]*string) (t template, err error) {
	t.scheme = "http"
	const standIn = "http://HOST"
	text := standIn
	for part := range strings.SplitSeq(keys, ",") {
		key, value, _ := strings.Cut(part, "=")
		key, value = strings.TrimSpace(key), strings.TrimSpace(value)
		switch {
		case key == "scheme":
			t.scheme = value
		case own[key] != nil:
			*own[key] = value
		case key != "" || value != "":
			text += "," + part
		}
	}
	if t.scheme != "http" && t.scheme != "https" {
		return t, fmt.Errorf("scheme=%s is unknown; use http or https", t.scheme)
	}
	if t.spec, err = worker.ParseSpec(text); err != nil {
		return t, errors.Unwrap(err) // without the stand-in's name
	}
	if t.spec.Name != "" {
		return t, errors.New("name= would give all its workers one id; leave it out")
	}
	for _, socket := range []string{t.spec.Events, t.spec.Replay} {
		if socket != "" && !strings.HasPrefix(socket, "tcp://*:") && !strings.HasPrefix(socket, "tcp://0.0.0.0:") {
			return t, fmt.Errorf("%s is one socket, and each worker has its own; write tcp://*:PORT, where * stands for the worker's host", socket)
		}
	}
	return t, nil
}

func (t template) at(host string, port int, name string) worker.Spec {
	spec := t.spec
	spec.URL, spec.Name = (&url.URL{Scheme: t.scheme, Host: net.JoinHostPort(host, strconv.Itoa(port))}).String(), name
	return spec
}

// splitHostPort reads HOST:PORT, and reports whether it is that.
func splitHostPort(address string) (host string, port int, ok bool) {
	host, digits, _ := net.SplitHostPort(address)
	number, err := strconv.ParseUint(digits, 10, 16)
	return host, int(number), err == nil && number > 0 && host != ""
}

// repeat runs a step at once, and again after each pause, until ctx ends.
func repeat(ctx context.Context, pause time.Duration, step func()) {
	for ctx.Err() == nil {
		step()
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
}
