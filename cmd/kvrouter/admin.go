package main

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/kvrouter/kvrouter/internal/access"
)

const maxAdminReplyBytes = 256 << 20

// adminFlags are shared by the commands that talk to a running router.
type adminFlags struct {
	Admin     string        `default:"127.0.0.1:8081" placeholder:"URL" help:"The router's admin address."`
	TokenFile string        `placeholder:"FILE" help:"File with an admin token."`
	CA        string        `name:"ca" placeholder:"FILE" help:"Certificate authority to trust for an https address."`
	Timeout   time.Duration `default:"5m" placeholder:"TIME" help:"Longest wait for the router."`
	JSON      bool          `name:"json" help:"Print JSON instead of a table."`

	connect func() (*adminConnection, error)
}

// adminError is the router's own refusal.
type adminError struct {
	status  int
	message string
}

func (e *adminError) Error() string { return e.message }

func isNotFound(err error) bool {
	refusal, ok := errors.AsType[*adminError](err)
	return ok && refusal.status == http.StatusNotFound
}

// adminConnection is what the flags come to. Its files are read once, so --token-file may be a pipe.
type adminConnection struct {
	base, token string
	transport   *http.Transport
}

// AfterApply is called by kong. The flags are used only at the first call, since doctor may need none.
func (a *adminFlags) AfterApply() error { //nolint:unparam // kong wants this signature
	a.connect = sync.OnceValues(a.newConnection)
	return nil
}

func (a *adminFlags) newConnection() (*adminConnection, error) {
	base, err := a.baseURL()
	if err != nil {
		return nil, err
	}
	token, err := readSecret("--token-file", a.TokenFile)
	if err != nil {
		return nil, err
	}
	trust, err := access.ClientTLS(a.CA)
	if err != nil {
		return nil, fmt.Errorf("--ca: %w", err)
	}
	return &adminConnection{base, token, &http.Transport{TLSClientConfig: trust, DisableKeepAlives: true}}, nil
}

func (a *adminFlags) baseURL() (string, error) {
	base := strings.TrimRight(a.Admin, "/")
	if _, err := strconv.Atoi(base); err == nil {
		return "", fmt.Errorf("--admin %s lacks a host; write, say, 127.0.0.1:%[1]s", base)
	}
	switch {
	case strings.Contains(base, "://"):
	case a.CA != "":
		base = "https://" + base
	default:
		base = "http://" + base
	}
	if parsed, err := url.Parse(base); err != nil || parsed.Host == "" || parsed.Scheme != "http" && parsed.Scheme != "https" {
		return "", errors.New("--admin is not valid; write it as HOST:PORT, or as an http or https URL")
	}
	return base, nil
}

// call makes one REST call. in is nil for a call without a body.
func (a *adminFlags) call(ctx context.Context, method, path string, in, out proto.Message) error {
	connection, err := a.connect()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, a.Timeout)
	defer cancel()
	request, err := connection.newRequest(ctx, method, path, in)
	if err != nil {
		return err
	}
	response, err := connection.transport.RoundTrip(request)
	if err != nil {
		return a.whyUnanswered(ctx, request.URL.Host, err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, maxAdminReplyBytes))
	if err != nil {
		return err
	}
	if response.StatusCode != http.StatusOK {
		return refusalIn(response, body)
	}
	if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(body, out); err != nil {
		return fmt.Errorf("%s does not answer like a router's admin port: %w", request.URL.Host, err)
	}
	return nil
}

func (c *adminConnection) newRequest(ctx context.Context, method, path string, in proto.Message) (*http.Request, error) {
	var body []byte
	var err error
	if in != nil {
		if body, err = protojson.Marshal(in); err != nil {
			return nil, err
		}
	}
	request, err := http.NewRequestWithContext(ctx, method, c.base+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	if c.token != "" {
		request.Header.Set("Authorization", "Bearer "+c.token)
	}
	request.Header.Set("Content-Type", "application/json")
	return request, nil
}

func (a *adminFlags) whyUnanswered(ctx context.Context, host string, err error) error {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, plain := errors.AsType[tls.RecordHeaderError](err)
	switch {
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return fmt.Errorf("%s did not answer within --timeout %v; a change that was asked for may still be made", host, a.Timeout)
	case ctx.Err() != nil:
		return errors.New("interrupted; a change that was asked for may still be made")
	case plain:
		return fmt.Errorf("%s does not use TLS; write --admin http://%[1]s", host)
	// A gRPC server speaks first. net/http words that in two ways, by whether the request had been sent by then.
	case strings.Contains(err.Error(), "malformed HTTP response"), strings.Contains(err.Error(), "readLoopPeekFailLocked: %!w(<nil>)"):
		return fmt.Errorf("%s does not speak HTTP/1, so it may be the gRPC port; give --admin the address that serve has as its --admin", host)
	case untrusted:
		return fmt.Errorf("the certificate of %s is not trusted; check the host's name, and give its authority with --ca: %w", host, err)
	}
	return fmt.Errorf("no router's admin port answers at %s; start kvrouter serve, or name its address with --admin: %w", host, err)
}

func refusalIn(response *http.Response, body []byte) error {
	var refusal struct{ Message string }
	if bytes.Contains(body, []byte("HTTP request to an HTTPS server")) {
		return fmt.Errorf("%s uses TLS; write --admin https://%[1]s", response.Request.URL.Host)
	}
	if json.Unmarshal(body, &refusal) != nil || refusal.Message == "" {
		return fmt.Errorf("%s answered %s, and not as a router's admin port does; check --admin", response.Request.URL.Host, response.Status)
	}
	if response.StatusCode == http.StatusUnauthorized {
		refusal.Message += " (--token-file)"
	}
	return &adminError{response.StatusCode, printable(refusal.Message)}
}
