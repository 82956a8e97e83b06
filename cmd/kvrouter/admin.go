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
	"strconv"
	"strings"
	"time"

	"go.uber.org/zap"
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

// call makes one REST call. in is nil for a call without a body.
func (a *adminFlags) call(ctx context.Context, method, path string, in, out proto.Message) error {
	ctx, cancel := context.WithTimeout(ctx, a.Timeout)
	defer cancel()
	request, err := a.newRequest(ctx, method, path, in)
	if err != nil {
		return err
	}
	trust, err := access.ClientTLS(a.CA)
	if err != nil {
		return fmt.Errorf("--ca: %w", err)
	}
	response, err := (&http.Transport{TLSClientConfig: trust, DisableKeepAlives: true}).RoundTrip(request)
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

func (a *adminFlags) newRequest(ctx context.Context, method, path string, in proto.Message) (*http.Request, error) {
	var body []byte
	var err error
	if in != nil {
		if body, err = protojson.Marshal(in); err != nil {
			return nil, err
		}
	}
	base := strings.TrimRight(a.Admin, "/")
	if _, err := strconv.Atoi(base); err == nil {
		return nil, fmt.Errorf("--admin %s lacks a host; write, say, 127.0.0.1:%[1]s", base)
	}
	if !strings.Contains(base, "://") {
		base = map[bool]string{false: "http://", true: "https://"}[a.CA != ""] + base
	}
	request, err := http.NewRequestWithContext(ctx, method, base+path, bytes.NewReader(body))
	if err != nil {
		return nil, fmt.Errorf("--admin: %w", err)
	}
	token, err := access.LoadSecret(a.TokenFile, zap.NewNop())
	if err != nil {
		return nil, fmt.Errorf("--token-file: %w", err)
	}
	if token != nil {
		request.Header.Set("Authorization", "Bearer "+token.Value())
	}
	request.Header.Set("Content-Type", "application/json")
	return request, nil
}

func (a *adminFlags) whyUnanswered(ctx context.Context, host string, err error) error {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	switch {
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return fmt.Errorf("%s did not answer within --timeout %v; a change that was asked for may still be made", host, a.Timeout)
	case ctx.Err() != nil:
		return errors.New("interrupted; a change that was asked for may still be made")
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
