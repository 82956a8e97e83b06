package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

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
		return fmt.Errorf("no router answers at %s; name its admin address with --admin: %w", request.URL.Host, err)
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

func refusalIn(response *http.Response, body []byte) error {
	var refusal struct{ Message string }
	if json.Unmarshal(body, &refusal) != nil || refusal.Message == "" {
		return fmt.Errorf("%s answered %s, and not as a router's admin port does; check --admin", response.Request.URL.Host, response.Status)
	}
	if response.StatusCode == http.StatusUnauthorized {
		refusal.Message += " (--token-file)"
	}
	return &adminError{response.StatusCode, printable(refusal.Message)}
}

// print writes a reply as JSON if that was asked for, and otherwise has forPeople write it.
func (a *adminFlags) print(reply proto.Message, forPeople func(*table)) error {
	if !a.JSON {
		t := &table{tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)}
		forPeople(t)
		return t.out.Flush()
	}
	data, err := protojson.MarshalOptions{UseProtoNames: true, EmitUnpopulated: true}.Marshal(reply)
	if err != nil {
		return err
	}
	var indented bytes.Buffer
	if err := json.Indent(&indented, data, "", "  "); err != nil {
		return err
	}
	_, err = fmt.Println(indented.String())
	return err
}

// table lines up rows on standard output.
type table struct{ out *tabwriter.Writer }

func (t *table) row(cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		texts[i] = printable(fmt.Sprint(cell))
	}
	fmt.Fprintln(t.out, strings.Join(texts, "\t"))
}

// line writes text that is not part of any column.
func (t *table) line(format string, args ...any) { t.row(fmt.Sprintf(format, args...)) }

// printable keeps a name from moving the terminal's cursor.
func printable(text string) string {
	if strings.ContainsFunc(text, unicode.IsControl) {
		return strconv.Quote(text)
	}
	return text
}
