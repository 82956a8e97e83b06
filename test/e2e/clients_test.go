package e2e

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestPagesOfAListedOriginCanReadEveryAnswer(t *testing.T) {
	t.Parallel()
	const page = "https://app.example.com"
	engine := startMock(t, "a", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Access-Control-Allow-Origin", "*") // as vLLM does
		w.Header().Set("Vary", "Accept")
		if body, _ := io.ReadAll(r.Body); bytes.Contains(body, []byte(`"stream"`)) {
			send(w, chunk("hi")+done)
		} else {
			answerOK(w, r)
		}
	})
	r := serveMocks(t, []*mock{engine}, "--cors-origin", "HTTPS://App.example.com:443/", "--cors-origin", "https://*.example.org",
		"--tenants", keyFile(t, "tenants:\n- {name: web, keys: [<web>], requests_per_minute: 600, permissions: [see-cache]}"))
	for origin, want := range map[string]string{
		page: page, "https://a.example.org": "https://a.example.org", "https://badexample.org": "", "http://app.example.com": "", "null": "",
	} {
		preflight := r.Do(http.MethodOptions, r.URL+string(openai.Chat), nil, "Origin", origin,
			"Access-Control-Request-Method", "POST", "Access-Control-Request-Headers", "authorization,content-type,x-stainless-os")
		if preflight.Status != http.StatusNoContent || preflight.Header.Get("Access-Control-Allow-Origin") != want ||
			(want != "") != strings.Contains(preflight.Header.Get("Access-Control-Allow-Headers"), "x-stainless-os") {
			t.Errorf("the preflight of %s got %d %v", origin, preflight.Status, preflight.Header)
		}
		for what, reply := range map[string]rig.Reply{
			"an answer": r.Served(openai.Chat, hello, bearer("web", "Origin", origin)...),
			"a stream":  r.Served(openai.Chat, hello.With("stream", true), bearer("web", "Origin", origin)...),
			"a 401":     r.Post(openai.Chat, hello, "Origin", origin),
			"a 404":     r.Post("/nothing", hello, bearer("web", "Origin", origin)...),
		} {
			header := reply.Header
			if strings.Join(header.Values("Access-Control-Allow-Origin"), "|") != want || !strings.Contains(fmt.Sprint(header["Vary"]), "Origin") {
				t.Errorf("%s to %s has %v", what, origin, header)
			}
			for name := range header {
				ours := strings.HasPrefix(name, "X-") && name != "X-Content-Type-Options" && name != "X-Accel-Buffering"
				if ours && want != "" && !strings.Contains(header.Get("Access-Control-Expose-Headers"), name) {
					t.Errorf("%s does not expose %s", what, name)
				}
			}
		}
	}
}

func TestCleartextHTTP2CarriesStreamsAndLargeBodies(t *testing.T) {
	t.Parallel()
	w := rig.Worker(t, sim.Config{Name: "a"})
	r := rig.Serve(t, []*sim.Server{w})
	transport := &http.Transport{Protocols: new(http.Protocols)}
	transport.Protocols.SetUnencryptedHTTP2(true)
	t.Cleanup(transport.CloseIdleConnections)
	client := r.Client
	client.HTTP = &http.Client{Transport: transport}

	release := holdAll(t, []*sim.Server{w}, 2)
	response, err := client.Open(t.Context(), http.MethodPost, r.URL+string(openai.Chat), rig.Chat("demo", "hi").With("stream", true))
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	events := bufio.NewReader(response.Body)
	if first, err := events.ReadString('\n'); response.ProtoMajor != 2 || err != nil || !strings.HasPrefix(first, "data: {") {
		t.Fatalf("over %s, the stream starts with %q, %v", response.Proto, first, err)
	}
	release()
	if rest, _ := io.ReadAll(events); !bytes.HasSuffix(rest, []byte(done)) {
		t.Errorf("the stream ends with %q", rest)
	}
	for range 3 { // more than headers may take, on one connection
		client.Served(openai.Chat, rig.Chat("demo", "hi").With("user", strings.Repeat("x", 5<<20)))
	}
	if reply := client.Do(http.MethodGet, r.AdminURL+"/healthz", nil); reply.Status != http.StatusOK {
		t.Errorf("the admin port answered %v", reply)
	}
}

// compressors have the two ways in which zstd is written: with the size in front, and as a stream.
var compressors = []struct {
	encoding string
	compress func(text string) string
}{
	{"gzip", func(text string) string {
		return compressWith(text, func(w io.Writer) io.WriteCloser { return gzip.NewWriter(w) })
	}},
	{"zstd", func(text string) string { return string(orPanic(zstd.NewWriter(nil)).EncodeAll([]byte(text), nil)) }},
	{"ZSTD", func(text string) string {
		return compressWith(text, func(w io.Writer) io.WriteCloser { return orPanic(zstd.NewWriter(w)) })
	}},
}

func compressWith(text string, open func(io.Writer) io.WriteCloser) string {
	var out strings.Builder
	writer := open(&out)
	_, _ = io.WriteString(writer, text)
	_ = writer.Close()
	return out.String()
}

func bodyOfSize(size int) string {
	const start, end = `{"model":"m","prompt":"hi","user":"`, `"}`
	return start + strings.Repeat("x", size-len(start+end)) + end
}

func TestACompressedBodyIsLimitedByItsDecodedSize(t *testing.T) {
	t.Parallel()
	const limit = 600 << 10
	engine := startMock(t, "a", answerOK)
	r := serveMocks(t, []*mock{engine}, "--max-body-bytes", "600KiB", "--max-bytes-in-flight", "600KiB")
	for _, c := range compressors {
		post := func(body string) rig.Reply {
			rig.Eventually(t, "the budget is free", func() bool { return r.Frontend.BytesInFlight() == 0 })
			return r.Post(openai.Completions, body, "Content-Encoding", c.encoding)
		}
		for _, size := range []int{100, limit} {
			body := bodyOfSize(size)
			for _, sent := range []string{c.compress(body), c.compress(body[:10]) + c.compress(body[10:])} {
				reply := post(sent)
				if got := engine.received(); reply.Status != 200 || got[len(got)-1] != body || engine.lastHeader()["Content-Encoding"] != nil {
					t.Errorf("%d bytes as %s got %v", size, c.encoding, reply)
				}
			}
		}
		for _, size := range []int{limit + 1, 8 * limit} {
			requireRefusal(t, post(c.compress(bodyOfSize(size))), 413, "larger than the limit")
		}
		whole := c.compress(bodyOfSize(5000))
		for _, broken := range []string{bodyOfSize(100), whole[:len(whole)-6], whole + "more text"} {
			requireRefusal(t, post(broken), 400, "that its Content-Encoding says")
		}
	}
	wide := compressWith(bodyOfSize(limit), func(w io.Writer) io.WriteCloser { return orPanic(zstd.NewWriter(w, zstd.WithWindowSize(16<<20))) })
	requireRefusal(t, r.Post(openai.Completions, wide, "Content-Encoding", "zstd"), 400, "window is over 8 MiB")
	for _, encoding := range []string{"br", "gzip, zstd"} {
		reply := r.Post(openai.Chat, hello, "Content-Encoding", encoding)
		if requireRefusal(t, reply, 415, encoding); reply.Header.Get("Accept-Encoding") != "gzip, zstd" {
			t.Errorf("the refusal has %v", reply.Header)
		}
	}
}

func TestADecodedBodyIsChargedToTheByteBudget(t *testing.T) {
	t.Parallel()
	for _, c := range compressors {
		open := make(chan struct{})
		engine := startMock(t, "a", func(w http.ResponseWriter, r *http.Request) { <-open; answerOK(w, r) })
		r := serveMocks(t, []*mock{engine}, "--max-body-bytes", "1MiB", "--max-bytes-in-flight", "1MiB")
		body, first := c.compress(bodyOfSize(700<<10)), make(chan rig.Reply, 1)
		go func() {
			reply, _ := r.Try(t.Context(), http.MethodPost, r.URL+string(openai.Completions), body, "Content-Encoding", c.encoding)
			first <- reply
		}()
		rig.Eventually(t, "the engine has the first", func() bool { return len(engine.received()) == 1 })
		requireRefusal(t, r.Post(openai.Completions, body, "Content-Encoding", c.encoding), 429, "bytes of bodies")
		close(open)
		if reply := <-first; reply.Status != http.StatusOK {
			t.Errorf("the first %s body got %v", c.encoding, reply)
		}
		rig.Eventually(t, "the budget is free", func() bool { return r.Frontend.BytesInFlight() == 0 })
	}
}

func TestTheAdviceOfA404FitsThePath(t *testing.T) {
	t.Parallel()
	r := serveMocks(t, nil)
	for path, advice := range map[string]string{
		"/chat/completions":                     "should end in /v1",
		"/models":                               "should end in /v1",
		"/v1/v1/messages":                       "it is /v1/messages, so this client's base URL should not end in /v1",
		"/v1/tokenize":                          "it is /tokenize",
		"/v1//chat/completions/":                "it is spelled /v1/chat/completions",
		"/v1/chat/completions/chat/completions": "should not hold the route itself",
		"/openai/v1/embeddings":                 "it is /v1/embeddings, with nothing in front",
		"/v1/load_lora_adapter":                 "admin routes are closed",
		"/v1/router/query":                      "on the admin port",
		"/v1/responses/x/y":                     "a stored response takes",
		"/v1/images/generations":                "--pass-route",
	} {
		requireRefusal(t, r.Post(openai.Endpoint(path), hello), 404, advice)
	}
}

func TestAResponsesErrorEventTakesTheNextSequenceNumber(t *testing.T) {
	t.Parallel()
	engine := startMock(t, "a", func(w http.ResponseWriter, r *http.Request) {
		for i, kind := range []string{"response.created", "response.output_text.delta", "response.output_text.delta"} {
			send(w, fmt.Sprintf("event: %s\ndata: {\"type\":%[1]q,\"sequence_number\":%d}\n\n: a comment\n\n", kind, i))
		}
		die(w, r)
	})
	reply := serveMocks(t, []*mock{engine}).Served(openai.Responses, rig.Body{"model": "m", "input": "hi", "stream": true})
	_, data, _ := strings.Cut(string(reply.Body), "event: error\ndata: ")
	var event struct {
		Code     string
		Sequence int `json:"sequence_number"`
	}
	if json.Unmarshal([]byte(data), &event) != nil || event.Sequence != 3 || event.Code != "worker_failed" {
		t.Errorf("the stream is %s", reply.Body)
	}
}
