package engine

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/kvrouter/kvrouter/internal/openai"
)

const (
	maxReplyBytes = 256 << 20 // a poll can return a whole event buffer
	maxErrorBytes = 4 << 10
)

// Client reaches one engine's HTTP routes. It is safe for concurrent use.
type Client struct {
	URL  string
	HTTP *http.Client // adds the workers' key, if there is one
}

// StatusError is an engine's answer other than 2xx.
type StatusError struct {
	Path   string
	Status int
	Body   string // its start; it may quote the request, so Error leaves it out
}

func (e *StatusError) Error() string {
	text := fmt.Sprintf("the engine answered %s with %d %s", e.Path, e.Status, http.StatusText(e.Status))
	if e.Status == http.StatusUnauthorized || e.Status == http.StatusForbidden {
		text += "; pass its key with --worker-key-file"
	}
	return text
}

// Is makes a missing route an ErrUnsupported.
func (e *StatusError) Is(target error) bool {
	return target == ErrUnsupported && (e.Status == http.StatusNotFound ||
		e.Status == http.StatusMethodNotAllowed || e.Status == http.StatusNotImplemented)
}

// Message returns the engine's own words, or "" if the body is not an engine's error.
func (e *StatusError) Message() string {
	body := []byte(e.Body)
	for _, raw := range [][]byte{
		openai.Member(openai.Member(body, "error"), "message"), openai.Member(body, "message"), openai.Member(body, "error_message"),
	} {
		if text, ok := openai.String(raw); ok {
			return text
		}
	}
	return ""
}

// Explained returns the error with the engine's own words, for calls that hold no prompt.
func (e *StatusError) Explained() error {
	if message := e.Message(); message != "" {
		return fmt.Errorf("%s: %s", e.Error(), message)
	}
	return e
}

// errNotJSON marks a 2xx answer in a shape that the route does not have in this dialect.
var errNotJSON = errors.New("not the JSON that was expected")

// Absent reports whether err shows that the engine will never answer a route as
// asked, as opposed to a failure that may pass.
func Absent(err error) bool {
	if refusal, ok := errors.AsType[*StatusError](err); ok {
		return errors.Is(err, ErrUnsupported) ||
			refusal.Status < http.StatusInternalServerError &&
				refusal.Status != http.StatusTooManyRequests && refusal.Status != http.StatusRequestTimeout
	}
	return errors.Is(err, errNotJSON)
}

// Do sends a request with an optional JSON body, and returns the body of a 2xx answer.
func (c *Client) Do(ctx context.Context, method, path string, body []byte) ([]byte, error) {
	return c.do(ctx, method, path, body, true)
}

func (c *Client) do(ctx context.Context, method, path string, body []byte, repeatable bool) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.URL+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	if body != nil {
		request.Header.Set("Content-Type", "application/json")
	}
	if repeatable {
		// This is not sent, but has net/http try again if a restart has killed an idle connection.
		request.Header["Idempotency-Key"] = nil
	}
	client := c.HTTP
	if client == nil {
		client = http.DefaultClient
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode/100 != 2 {
		start, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorBytes))
		return nil, &StatusError{Path: path, Status: response.StatusCode, Body: string(start)}
	}
	reply, err := io.ReadAll(io.LimitReader(response.Body, maxReplyBytes+1))
	if err != nil {
		return nil, fmt.Errorf("reading the engine's answer to %s: %w", path, err)
	}
	if len(reply) > maxReplyBytes {
		return nil, fmt.Errorf("the engine's answer to %s is longer than %d bytes", path, maxReplyBytes)
	}
	return reply, nil
}

// Get decodes the JSON at path into reply.
func (c *Client) Get(ctx context.Context, path string, reply any) error {
	return c.exchange(ctx, http.MethodGet, path, nil, reply, true)
}

// Post sends JSON, and decodes the answer into reply unless that is nil.
func (c *Client) Post(ctx context.Context, path string, body []byte, reply any) error {
	return c.exchange(ctx, http.MethodPost, path, body, reply, true)
}

// Drain is Post for a route that hands out each thing once. It never tries again, which would hide a lost answer.
func (c *Client) Drain(ctx context.Context, path string, reply any) error {
	return c.exchange(ctx, http.MethodPost, path, nil, reply, false)
}

func (c *Client) exchange(ctx context.Context, method, path string, body []byte, reply any, repeatable bool) error {
	answer, err := c.do(ctx, method, path, body, repeatable)
	if err != nil || reply == nil {
		return err
	}
	if json.Unmarshal(answer, reply) != nil {
		return fmt.Errorf("the engine's answer to %s is %w", path, errNotJSON)
	}
	return nil
}
