package discovery

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/text/encoding/unicode"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func describe(list []endpoint, err error) string {
	if err != nil {
		return "error: " + err.Error()
	}
	var words []string
	for _, e := range list {
		words = append(words, strings.TrimPrefix(e.spec.Name+"@"+e.spec.URL, "@")+[]string{"", "/unready", "/terminating"}[e.condition])
	}
	return "[" + strings.Join(words, " ") + "]"
}

// follow runs a source, and returns a function that waits for an answer which starts with a text.
func follow(t *testing.T, text string) (await func(want string)) {
	source, err := ParseSource(text)
	check(t, err)
	var latest atomic.Value
	latest.Store("nothing")
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { source.follow(ctx, func(list []endpoint, err error) { latest.Store(describe(list, err)) }) })
	t.Cleanup(func() { cancel(); running.Wait() })
	return func(want string) {
		t.Helper()
		for deadline := time.Now().Add(time.Minute); !strings.HasPrefix(latest.Load().(string), want); time.Sleep(5 * time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("the source says %s, want %s", latest.Load(), want)
			}
		}
	}
}

func TestABadSourceNamesTheFix(t *testing.T) {
	for text, want := range map[string]string{
		"/etc/workers":                       "write file:///PATH",
		"file://workers":                     "the path must be absolute",
		"file://" + t.TempDir():              "is not a regular file",
		"dns://vllm":                         "write dns://NAME:PORT",
		"dns://vllm:0":                       "write dns://NAME:PORT",
		"dns://vllm:80,name=a":               "all its workers one id",
		"dns://vllm:80,colour=red":           `dns://vllm:80: key "colour" is unknown`,
		"dns://vllm:80,scheme=ftp":           "use http or https",
		"dns://vllm:80,resolver=consul":      "write HOST:PORT",
		"dns://vllm:80,events=tcp://gpu:555": "write tcp://*:PORT",
		"k8s://vllm":                         "write k8s://NAMESPACE/SERVICE",
		"k8s://llm/a&watch=1":                "write k8s://NAMESPACE/SERVICE",
	} {
		if _, err := ParseSource(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v, want %s", text, err, want)
		}
	}
}

func TestAListIsReadHoweverItWasSaved(t *testing.T) {
	const clean, both = "http://a:1\nhttp://b:2,name=b#1\n", "[http://a:1 b#1@http://b:2]"
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	check(t, err)
	for text, want := range map[string]string{
		clean: both, wide: both, "\ufeff" + clean: both, strings.TrimSpace(clean): both, clean + clean: both,
		strings.ReplaceAll(clean, "\n", "\r\n"):                           both,
		strings.ReplaceAll(clean, "\n", "\r"):                             both,
		"# GPUs\n\n http://a:1/v1/ # old\n\u200bhttp://b:2, name=b#1,,\n": both,
		"http://a:1\n\nb:2\n":                                             `error: line 3: worker URL "b:2" is not valid`,
		"http://a:1 http://b:2\n":                                         "error: line 1: ",
		"http://a:1,name=x\nhttp://b:2,name=x":                            `error: line 2: two workers have the id "x"`,
		"http://a:1,name=caf\xe9":                                         "error: line 1 is not UTF-8",
	} {
		path := filepath.Join(t.TempDir(), "workers")
		check(t, os.WriteFile(path, []byte(text), 0o600))
		if got := describe(readList(path)); !strings.HasPrefix(got, want) {
			t.Errorf("%q gives %s, want %s", text, got, want)
		}
	}
}

func TestAFileIsFollowedThroughTheSwapsOfAConfigMap(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	check(t, os.Symlink("..data/workers", dir+"/workers"))
	await := follow(t, "file://"+dir+"/workers")
	await("error: open ")
	for i, url := range []string{"http://a:1", "http://b:1"} {
		version := fmt.Sprint("..", i)
		check(t, os.Mkdir(dir+"/"+version, 0o700))
		check(t, os.WriteFile(dir+"/"+version+"/workers", []byte(url), 0o600))
		check(t, os.Chtimes(dir+"/"+version+"/workers", time.Unix(1, 0), time.Unix(1, 0)))
		check(t, os.Symlink(version, dir+"/..data_tmp"))
		check(t, os.Rename(dir+"/..data_tmp", dir+"/..data"))
		await("[" + url + "]")
	}
}

type zone struct {
	code      dnsmessage.RCode
	addresses []string
}

func serveDNS(t *testing.T, current *atomic.Pointer[zone]) (address string) {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	go func() {
		for buffer := make([]byte, 1500); ; {
			n, client, err := conn.ReadFrom(buffer)
			var m dnsmessage.Message
			if err != nil || m.Unpack(buffer[:n]) != nil {
				return
			}
			z, question := current.Load(), m.Questions[0]
			m.Response, m.Authoritative, m.RCode, m.Additionals = true, true, z.code, nil
			for _, text := range z.addresses {
				header := dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class}
				if ip := netip.MustParseAddr(text); ip.Is4() && question.Type == dnsmessage.TypeA {
					m.Answers = append(m.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AResource{A: ip.As4()}})
				} else if ip.Is6() && question.Type == dnsmessage.TypeAAAA {
					m.Answers = append(m.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AAAAResource{AAAA: ip.As16()}})
				}
			}
			reply, _ := m.Pack()
			_, _ = conn.WriteTo(reply, client)
		}
	}()
	return conn.LocalAddr().String()
}

func TestDNSTellsAnOutageFromANameThatIsGone(t *testing.T) {
	t.Parallel()
	for want, z := range map[string]zone{
		"[https://127.0.0.2:8000 https://127.0.0.3:8000]": {addresses: []string{"127.0.0.3", "::1", "127.0.0.2"}},
		"[https://[::1]:8000]":                            {addresses: []string{"::1"}},
		"[]":                                              {code: dnsmessage.RCodeNameError},
		"error: the lookup failed":                        {code: dnsmessage.RCodeServerFailure},
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			var current atomic.Pointer[zone]
			current.Store(&zone{addresses: []string{"127.0.0.9"}})
			await := follow(t, "dns://vllm.test.:8000,scheme=https,resolver="+serveDNS(t, &current))
			await("[https://127.0.0.9:8000]")
			current.Store(&z)
			await(want)
		})
	}
}

// make test-helm follows a real API server. This one plays what is hard to make that do.
func TestAServiceIsListedAgainAfterEachBrokenWatch(t *testing.T) {
	var list atomic.Value
	events := make(chan string)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch query := r.URL.Query(); {
		case list.Load() == "":
			http.Error(w, `{"message":"no"}`, http.StatusForbidden)
		case r.URL.Path != "/proxy/apis/discovery.k8s.io/v1/namespaces/llm/endpointslices":
			http.NotFound(w, r)
		case !query.Has("watch"):
			fmt.Fprintf(w, `{"metadata":{"resourceVersion":"7"},"items":[%s]}`, list.Load())
		case query.Get("resourceVersion") == "7":
			w.(http.Flusher).Flush()
			select {
			case event := <-events:
				fmt.Fprint(w, event)
			case <-r.Context().Done():
			}
		}
	}))
	t.Cleanup(server.Close)
	config := filepath.Join(t.TempDir(), "config")
	check(t, os.WriteFile(config, fmt.Appendf(nil, `{current-context: c, contexts: [{name: c, context: {cluster: c}}],
  clusters: [{name: c, cluster: {server: "%s/proxy"}}]}`, server.URL), 0o600))
	t.Setenv("KUBECONFIG", config)

	list.Store(`{"metadata":{"name":"v6"},"ports":[{"port":80}],"endpoints":[{"addresses":["::1"],"targetRef":{"kind":"Pod","name":"a"}}]},
{"metadata":{"name":"x"},"ports":[{"name":"metrics","port":90},{"name":"http","port":80}],"endpoints":[
  {"addresses":["127.0.0.2"],"targetRef":{"kind":"Pod","name":"a"},"conditions":{"ready":false,"terminating":true}},
  {"addresses":["127.0.0.3"],"targetRef":{"kind":"Pod","name":"a"}}, {"addresses":["127.0.0.4"],"conditions":{"ready":false}}]},
{"metadata":{"name":"placeholder"},"ports":null,"endpoints":null}`)
	await := follow(t, "k8s://llm/vllm")
	await("[a@http://127.0.0.3:80 http://127.0.0.4:80/unready]")

	list.Store(`{"ports":[{"name":"a","port":1},{"name":"b","port":2}],"endpoints":[{"addresses":["127.0.0.2"]}]}`)
	events <- `{"type":"ERROR","object":{"kind":"Status","metadata":{},"code":410}}`
	await("error: its pods' ports are [a 1, b 2]; name the engines' own")

	list.Store("")
	events <- `{"type":"MODIFIED","object":{"meta`
	await("error: the API server answers 403 Forbidden: no; the router needs a Role")
}
