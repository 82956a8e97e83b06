package worker

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Spec is what a user says about a worker. The engine is asked for whatever is left empty.
type Spec struct {
	URL       string // without a trailing slash or /v1
	Name      string
	Engine    string
	Events    string // ZMQ endpoint of rank 0's events
	Replay    string // ZMQ endpoint of rank 0's replay socket
	BlockSize int
	Role      Role
	Peer      string // host:port of rank 0's peer tier, or NoPeer
}

// NoPeer is the value of peer= that keeps a worker out of all pulls.
const NoPeer = "off"

const (
	maxNameBytes = 253
	maxBlockSize = 1 << 20
)

var engines = []string{"vllm", "sglang", "trtllm", "generic"}

// ParseSpec reads URL[,key=value...].
func ParseSpec(text string) (Spec, error) {
	parts := strings.Split(strings.TrimSpace(text), ",")
	base, err := ParseURL(parts[0])
	if err != nil {
		return Spec{}, err
	}
	spec := Spec{URL: base}
	var seen []string
	for _, part := range parts[1:] {
		key, value, found := strings.Cut(part, "=")
		key, value = strings.TrimSpace(key), strings.TrimSpace(value)
		switch {
		case !found || value == "":
			err = fmt.Errorf("%q is not key=value; write, say, name=a, and give each worker its own --worker", part)
		case slices.Contains(seen, key):
			err = fmt.Errorf("%s is given twice; keep one", key)
		default:
			err = spec.set(key, value)
		}
		if err != nil {
			return Spec{}, fmt.Errorf("worker %s: %w", base, err)
		}
		seen = append(seen, key)
	}
	return spec, nil
}

func (s *Spec) set(key, value string) (err error) {
	switch key {
	case "name":
		s.Name = value
		return CheckID(value)
	case "engine":
		s.Engine = value
		if !slices.Contains(engines, value) {
			return fmt.Errorf("engine=%s is unknown; use one of %s", value, strings.Join(engines, ", "))
		}
	case "events":
		s.Events = value
		return checkEndpoint(key, value)
	case "replay":
		s.Replay = value
		return checkEndpoint(key, value)
	case "peer":
		s.Peer = value
		if host, _, _ := net.SplitHostPort(value); value != NoPeer && (host == "" || checkEndpoint(key, "tcp://"+value) != nil) {
			return fmt.Errorf("peer=%s is not the address of a peer tier; write HOST:PORT, or off", value)
		}
	case "block-size":
		size, err := strconv.Atoi(value)
		if err != nil || size < 1 || size > maxBlockSize {
			return fmt.Errorf("block-size=%s is not a number of tokens from 1 to %d", value, maxBlockSize)
		}
		s.BlockSize = size
	case "role":
		s.Role, err = ParseRole(value)
		return err
	default:
		return fmt.Errorf("key %q is unknown; use name, engine, role, events, replay, peer or block-size", key)
	}
	return nil
}

// ParseURL checks an engine's base URL and returns it in canonical form.
func ParseURL(text string) (string, error) {
	parsed, err := url.Parse(strings.TrimSpace(text))
	if err == nil && parsed.User != nil {
		return "", fmt.Errorf("worker URL %s holds credentials; pass the key with --worker-key-file", parsed.Redacted())
	}
	if err != nil || (parsed.Scheme != "http" && parsed.Scheme != "https") || parsed.Hostname() == "" ||
		parsed.RawQuery != "" || parsed.Fragment != "" {
		return "", fmt.Errorf("worker URL %q is not valid; write it as http://HOST:PORT", text)
	}
	// Clients are used to base URLs that end in /v1.
	path := strings.TrimSuffix(strings.TrimRight(parsed.EscapedPath(), "/"), "/v1")
	return parsed.Scheme + "://" + parsed.Host + path, nil
}

// CheckID refuses a worker id that could not travel in a header.
func CheckID(id string) error {
	if id == "" || len(id) > maxNameBytes || !utf8.ValidString(id) ||
		strings.ContainsFunc(id, unicode.IsControl) || strings.TrimSpace(id) != id {
		return errors.New("a worker's name must be 1 to 253 bytes of printable text")
	}
	return nil
}

func checkEndpoint(key, endpoint string) error {
	if path, ok := strings.CutPrefix(endpoint, "ipc://"); ok && path != "" {
		return nil
	}
	if address, ok := strings.CutPrefix(endpoint, "tcp://"); ok {
		if _, port, err := net.SplitHostPort(address); err == nil {
			if number, err := strconv.ParseUint(port, 10, 16); err == nil && number > 0 {
				return nil
			}
		}
	}
	return fmt.Errorf("%s=%s is not a ZMQ endpoint; write tcp://HOST:PORT or ipc://PATH", key, endpoint)
}

// ID is the worker's name, or else the host and port of the URL that routers use.
func (s Spec) ID(advertisedURL string) string {
	if s.Name != "" {
		return s.Name
	}
	parsed, err := url.Parse(advertisedURL)
	if err != nil {
		return advertisedURL
	}
	port := parsed.Port()
	if port == "" {
		port = map[string]string{"http": "80", "https": "443"}[parsed.Scheme]
	}
	return net.JoinHostPort(parsed.Hostname(), port)
}
