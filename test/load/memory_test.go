//go:build load

package load

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/status"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
)

// An input makes a request of about a size, and returns a function that sends it and names the outcome.
type input func(r router, size int) (send func() string)

// repeated fills a form's "..." with an item.
func repeated(form, item string, size int) string {
	return strings.Replace(form, "...", strings.Repeat(item, size/len(item)), 1)
}

func overHTTP(path, form, item string) input {
	return func(r router, size int) func() string {
		url, body := r.URL+path, repeated(form, item, size)
		if strings.HasPrefix(path, "/v1/router/") {
			url = r.AdminURL + path
		}
		return func() string { return fmt.Sprint(r.post(url, "a", body)) }
	}
}

func overGRPC(query func(size int) *pb.QueryRequest) input {
	return func(r router, size int) func() string {
		in, client := query(size), pb.NewRouterClient(r.Dial())
		return func() string {
			_, err := client.Query(r.t.Context(), in)
			return status.Code(err).String()
		}
	}
}

const (
	chat, completions, query = "/v1/chat/completions", "/v1/completions", "/v1/router/query"
	hi                       = `{"role":"user","content":"hi"}`
)

var inputs = map[string]input{
	"digits":        overHTTP(completions, `{"model":"m","prompt":"..."}`, "1234567"),
	"one word":      overHTTP(completions, `{"model":"m","prompt":"..."}`, "ab"),
	"escapes":       overHTTP(chat, `{"model":"m","messages":[{"role":"user","content":"..."}]}`, `a\n`),
	"token ids":     overHTTP(completions, `{"model":"m","prompt":[...1]}`, "1,"),
	"batch":         overHTTP(completions, `{"model":"m","prompt":[..."a"]}`, `"a",`),
	"batch of ids":  overHTTP(completions, `{"model":"m","prompt":[...[1]]}`, `[1],`),
	"long batch":    overHTTP("/v1/embeddings", `{"model":"m","input":[..."a"]}`, `"`+strings.Repeat("1", 50_000)+`",`),
	"documents":     overHTTP("/v1/rerank", `{"model":"m","query":"a","documents":[..."a"]}`, `"a",`),
	"messages":      overHTTP(chat, `{"model":"m","messages":[...`+hi+`]}`, hi+","),
	"anthropic":     overHTTP("/v1/messages", `{"model":"m","system":"...","messages":[`+hi+`]}`, "1 "),
	"responses":     overHTTP("/v1/responses", `{"model":"m","instructions":"...","input":"hi"}`, "1 "),
	"tool schema":   overHTTP(chat, `{"model":"m","messages":[`+hi+`],"tools":[{"function":{"name":"f","parameters":{"a":[...{}]}}}]}`, `{"a":{}},`),
	"tool call":     overHTTP(chat, `{"model":"m","messages":[{"role":"assistant","tool_calls":[{"function":{"name":"f","arguments":"{\"a\":[...0]}"}}]}]}`, "{},"),
	"image":         overHTTP(chat, `{"model":"m","messages":[{"role":"user","content":[{"type":"image_url","uuid":"u","image_url":{"url":"data:image/png;base64,..."}}]}]}`, "AAAA"),
	"annotations":   overHTTP(completions, `{"model":"m","prompt":"a","nvext":{"annotations":[...""]}}`, `"",`),
	"stop strings":  overHTTP(completions, `{"model":"m","prompt":"a","stream":true,"stop":[..."a"]}`, `"a",`),
	"model name":    overHTTP(completions, `{"model":"..."}`, `a\n`),
	"large answer":  overHTTP(completions+"?answer", `{"model":"m","prompt":"a"}`, " "),
	"REST prompt":   overHTTP(query, `{"prompt":"..."}`, "1234567"),
	"REST body":     overHTTP(query, `{"request_json":"{\"prompt\":[...1]}"}`, "1,"),
	"REST ids":      overHTTP(query, `{"token_ids":[...1]}`, "1,"),
	"REST long ids": overHTTP(query, `{"tokenIds":[...1]}`, "100000,"),
	"REST workers":  overHTTP(query, `{"prompt":"a","worker_ids":[...""]}`, `"",`),
	"gRPC prompt":   overGRPC(func(size int) *pb.QueryRequest { return &pb.QueryRequest{Prompt: strings.Repeat("1", size)} }),
	"gRPC controls": overGRPC(func(size int) *pb.QueryRequest { return &pb.QueryRequest{Prompt: strings.Repeat("\x01", size)} }),
	"gRPC ids":      overGRPC(func(size int) *pb.QueryRequest { return &pb.QueryRequest{TokenIds: make([]uint32, size)} }),
	"gRPC workers": overGRPC(func(size int) *pb.QueryRequest {
		return &pb.QueryRequest{Prompt: "a", WorkerIds: make([]string, size/2)}
	}),
}

// grows fails unless a fresh router's resident memory peaks at less than limit MiB above where it began. A budget of 0 is the default.
func grows(t *testing.T, budget, limit int, load func(r router) (outcome any)) {
	flags := []string{"--worker", startEngine(t), "--tokenizer", cmp.Or(os.Getenv("KVROUTER_TEST_TOKENIZER"), "builtin"), "--queue-length", "0"}
	if budget > 0 {
		flags = append(flags, "--max-bytes-in-flight", fmt.Sprint(budget, "MiB"), "--max-body-bytes", fmt.Sprint(min(budget, 64), "MiB"))
	}
	r := startRouter(t, flags...)
	before := r.resident("VmRSS")
	if err := os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", r.PID()), []byte("5"), 0); err != nil { // forgets the peak so far
		t.Fatal(err)
	}
	outcome := load(r)
	growth := r.resident("VmHWM") - before
	if t.Logf("%d MiB more, of %d allowed: %v", growth, limit, outcome); growth >= limit {
		t.Fail()
	}
	if got := r.post(r.URL+completions, "b", `{"model":"m","prompt":"hi"}`); got != http.StatusOK {
		t.Errorf("another tenant then gets %d", got)
	}
}

func TestEachKindOfLargeInput(t *testing.T) {
	for _, name := range slices.Sorted(maps.Keys(inputs)) {
		t.Run(name+"/alone", func(t *testing.T) {
			grows(t, 0, 1024, func(r router) any { return inputs[name](r, 63*mib)() })
		})
		t.Run(name+"/crowd", func(t *testing.T) {
			grows(t, 64, 4*64, func(r router) any {
				var mu sync.Mutex
				outcomes := map[string]int{}
				for _, size := range []int{63 * mib, 7 * mib, 200 << 10} {
					send := inputs[name](r, size)
					together(min(128*mib/size, 16), func(int) {
						outcome := send()
						mu.Lock()
						defer mu.Unlock()
						outcomes[outcome]++
					})
				}
				return outcomes
			})
		})
	}
}

func (r router) dial(address string) net.Conn {
	conn := must(net.Dial("tcp", strings.TrimPrefix(address, "http://")))
	r.t.Cleanup(func() { conn.Close() })
	return conn
}

func TestUploadsThatStall(t *testing.T) {
	for _, sent := range []int{mib + 1, 63 * mib} {
		grows(t, 64, 4*64, func(r router) any {
			start := make([]byte, sent)
			for range 16 {
				conn := r.dial(r.URL)
				fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer a\r\nContent-Length: %d\r\n\r\n", completions, 64*mib)
				_, _ = conn.Write(start) // some are refused
			}
			together(70, func(int) {
				if got := r.post(r.URL+completions, "b", repeated(`{"model":"m","prompt":"..."}`, "word ", 100<<10)); got != http.StatusOK {
					t.Errorf("another tenant gets %d", got)
				}
			})
			return fmt.Sprint("16 have sent ", sent/mib, " MiB")
		})
	}
}

func TestUnfinishedHeaders(t *testing.T) {
	for _, kibibytes := range []int{31, 250} {
		grows(t, 64, 4*64, func(r router) any {
			start := "POST / HTTP/1.1\r\n"
			for i := 0; len(start) < kibibytes<<10; i++ {
				start += fmt.Sprintf("%x:\r\n", i)
			}
			for i := range 1000 {
				_, _ = io.WriteString(r.dial([]string{r.URL, r.AdminURL}[i%2]), start) // some are hung up on
			}
			time.Sleep(2 * time.Second) // nothing tells when the router has read them
			return fmt.Sprintf("1,000 of %d KiB", kibibytes)
		})
	}
}

func TestUnfinishedGRPCCalls(t *testing.T) {
	message := append(messagePrefix(15*mib), make([]byte, 15*mib-1)...)
	for _, method := range []string{"/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch", pb.Router_Query_FullMethodName} {
		grows(t, 16, 4*16, func(r router) any {
			together(20, func(int) {
				client := &http.Transport{Protocols: new(http.Protocols)}
				client.Protocols.SetUnencryptedHTTP2(true)
				body, writer := io.Pipe()
				request := must(http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+r.Dial().Target()[len("passthrough:///"):]+method, body))
				request.Header.Set("Content-Type", "application/grpc")
				go func() {
					if response, err := client.RoundTrip(request); err == nil {
						response.Body.Close()
					}
					body.Close()
				}()
				_, _ = writer.Write(message) // it returns once the router has taken it or refused it
			})
			return method
		})
	}
}

// messagePrefix is the prefix of a gRPC message.
func messagePrefix(length int) []byte {
	return binary.BigEndian.AppendUint32([]byte{0}, uint32(length))
}

func TestOpenStreamsThatCarriedALargeEvent(t *testing.T) {
	grows(t, 64, 4*64, func(r router) any {
		together(20, func(int) {
			body := `{"model":"m","prompt":"a","stream":true}`
			response, err := r.Open(t.Context(), http.MethodPost, r.URL+completions+"?event", body, "Authorization", "Bearer a")
			if err != nil {
				t.Error(err)
				return
			}
			t.Cleanup(func() { response.Body.Close() })
			if _, err := io.CopyN(io.Discard, response.Body, 30*mib); err != nil {
				t.Error(err)
			}
		})
		return "20 of 30 MiB"
	})
}
