// Package hub is a client for the Hugging Face hub. It shares its cache folder and environment
// variables with Hugging Face's own libraries. A Client is safe for concurrent use, also by several
// processes on one cache.
package hub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

var (
	// ErrNotFound means that the repository, revision or file does not exist.
	ErrNotFound = errors.New("not found")
	// ErrDenied means that the hub refused access. It also answers so for an unknown repository.
	ErrDenied = errors.New("access denied")
	// ErrOffline means that HF_HUB_OFFLINE forbids the request that was needed.
	ErrOffline = errors.New("HF_HUB_OFFLINE is set")
)

const (
	defaultEndpoint = "https://huggingface.co"
	maxRedirects    = 10
	// maxDownloadBytes bounds a file in the cache. The largest tokenizers are about 35 MB.
	maxDownloadBytes = 256 << 20
	// maxOpenBytes bounds a streamed file. It is the hub's own limit for most files.
	maxOpenBytes = 50 << 30
	maxListBytes = 32 << 20
)

// Client reads model repositories. Make one with FromEnv.
type Client struct {
	endpoint string
	token    string
	cacheDir string
	offline  bool
	// patience is how long the hub may stay silent, before its answer or within it.
	patience time.Duration
}

// FromEnv returns a client set up by HF_ENDPOINT, HF_HOME, HF_HUB_CACHE, HF_HUB_OFFLINE, and HF_TOKEN
// or else the file that "hf auth login" writes (HF_TOKEN_PATH).
func FromEnv() *Client {
	userHome, err := os.UserHomeDir()
	if err != nil {
		userHome = os.TempDir()
	}
	path := func(variable, fallback string) string {
		value := os.Getenv(variable)
		if rest, ok := strings.CutPrefix(value, "~/"); ok {
			return filepath.Join(userHome, rest)
		}
		return cmp.Or(value, fallback)
	}
	home := path("HF_HOME", filepath.Join(path("XDG_CACHE_HOME", filepath.Join(userHome, ".cache")), "huggingface"))
	token := cmp.Or(os.Getenv("HF_TOKEN"), os.Getenv("HUGGING_FACE_HUB_TOKEN"))
	if token == "" {
		saved, _ := os.ReadFile(path("HF_TOKEN_PATH", filepath.Join(home, "token"))) // no file, no token
		token = string(saved)
	}
	return &Client{
		endpoint: strings.TrimRight(cmp.Or(os.Getenv("HF_ENDPOINT"), defaultEndpoint), "/"),
		token:    strings.TrimSpace(token),
		cacheDir: path("HF_HUB_CACHE", path("HUGGINGFACE_HUB_CACHE", filepath.Join(home, "hub"))),
		offline:  slices.Contains([]string{"1", "ON", "YES", "TRUE"}, strings.ToUpper(os.Getenv("HF_HUB_OFFLINE"))),
		patience: time.Minute,
	}
}

// Open streams a file without caching it. An empty revision means main. Reading fails if the file
// arrives incomplete.
func (c *Client) Open(ctx context.Context, repo, revision, file string) (io.ReadCloser, error) {
	ref, err := newFileRef(repo, revision, file)
	if err != nil {
		return nil, err
	}
	answer, err := c.request(ctx, http.MethodGet, ref.urlPath(), maxOpenBytes)
	if err != nil {
		return nil, fmt.Errorf("hub: %s: %w", ref, err)
	}
	return answer.body, nil
}

// answer is a response of the hub.
type answer struct {
	// header is the last that the hub itself sent. A storage host that it redirects to knows no commits.
	header http.Header
	body   io.ReadCloser
}

// request follows redirects, and gives the token only to the endpoint's own scheme, host and port.
// If the status is not 200 it returns an error, and the header without a body.
func (c *Client) request(ctx context.Context, method, path string, limit int64) (answer, error) {
	if c.offline {
		return answer{}, ErrOffline
	}
	origin, err := url.Parse(c.endpoint + path)
	if err != nil || origin.Host == "" || origin.Scheme != "http" && origin.Scheme != "https" {
		return answer{}, errors.New("HF_ENDPOINT is not an http or https URL")
	}
	body := newGuardedBody(ctx, c.patience, limit)
	resp, header, err := c.follow(body.ctx, method, origin) //nolint:bodyclose // body closes it
	if err != nil {
		err = cmp.Or(context.Cause(body.ctx), err)
		_ = body.Close()
		return answer{}, err
	}
	body.source = resp.Body
	body.watchdog.Stop()
	if err := checkResponse(resp, limit); err != nil {
		_ = body.Close()
		return answer{header: header}, err
	}
	return answer{header: header, body: body}, nil
}

func (c *Client) follow(ctx context.Context, method string, origin *url.URL) (*http.Response, http.Header, error) {
	var header http.Header
	target := origin
	for range maxRedirects {
		req, err := http.NewRequestWithContext(ctx, method, target.String(), nil)
		if err != nil {
			return nil, nil, errors.New("the hub redirected to an invalid URL")
		}
		req.Header.Set("User-Agent", "kvrouter")
		req.Header.Set("Accept-Encoding", "identity") // keeps sizes and ETags those of the file
		atHub := target.Scheme == origin.Scheme && target.Host == origin.Host
		if atHub && c.token != "" {
			req.Header.Set("Authorization", "Bearer "+c.token)
		}
		// Unlike http.Client, the transport leaves signed URLs out of its errors.
		resp, err := http.DefaultTransport.RoundTrip(req)
		if err != nil {
			return nil, nil, err
		}
		if header == nil || atHub && resp.Header.Get(commitHeader) != "" && header.Get(linkedETagHeader) == "" {
			header = resp.Header
		}
		next, _ := resp.Location() // nil if there is none
		if resp.StatusCode/100 != 3 || next == nil {
			return resp, header, nil
		}
		if method == http.MethodHead && header.Get(commitHeader) != "" && header.Get(linkedETagHeader) != "" {
			resp.StatusCode = http.StatusOK // all that was asked is known
			return resp, header, nil
		}
		_ = resp.Body.Close()
		if target.Scheme == "https" && next.Scheme != "https" {
			return nil, nil, errors.New("the hub redirected from https to an unencrypted URL")
		}
		target = next
	}
	return nil, nil, fmt.Errorf("more than %d redirects", maxRedirects)
}

func checkResponse(resp *http.Response, limit int64) error {
	switch status := resp.StatusCode; {
	case status == http.StatusNotFound:
		return ErrNotFound
	case status == http.StatusUnauthorized, status == http.StatusForbidden:
		return fmt.Errorf("%w (HTTP %d): check the name, and set HF_TOKEN for a gated or private model", ErrDenied, status)
	case status != http.StatusOK:
		return fmt.Errorf("the hub answered HTTP %d", status)
	case resp.ContentLength > limit:
		return tooLarge(limit)
	}
	return nil
}

func tooLarge(limit int64) error { return fmt.Errorf("larger than the limit of %d MiB", limit>>20) }

// guardedBody ends a response that stalls or outgrows its limit.
type guardedBody struct {
	source      io.ReadCloser
	ctx         context.Context
	cancel      context.CancelCauseFunc
	watchdog    *time.Timer
	patience    time.Duration
	size, limit int64
}

func newGuardedBody(ctx context.Context, patience time.Duration, limit int64) *guardedBody {
	b := &guardedBody{source: http.NoBody, patience: patience, limit: limit}
	b.ctx, b.cancel = context.WithCancelCause(ctx)
	b.watchdog = time.AfterFunc(patience, func() { b.cancel(fmt.Errorf("the hub sent nothing for %v", patience)) })
	return b
}

func (b *guardedBody) Read(p []byte) (int, error) {
	b.watchdog.Reset(b.patience)
	n, err := b.source.Read(p)
	b.watchdog.Stop()
	if b.size += int64(n); b.size > b.limit {
		return 0, tooLarge(b.limit)
	}
	if err != nil && !errors.Is(err, io.EOF) {
		err = cmp.Or(context.Cause(b.ctx), err)
	}
	return n, err
}

func (b *guardedBody) Close() error {
	b.watchdog.Stop()
	defer b.cancel(nil)
	return b.source.Close()
}
