package app

import (
	"fmt"
	"strings"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
)

func TestALikelySlipIsWarnedOfAndStopsNothing(t *testing.T) {
	for _, c := range []struct {
		flag, text, want string
		times            int // in a start and a reload
	}{
		{"--config", "cluster: a\nmodel: “m”", "line 2: curly quotes", 2},
		{"--config", "models:\n- name: m\n  aliases: [a, ‘b’]", "line 3: curly quotes", 2},
		{"--config", "# “a”\nmodel: '“m”'\nmodels: [{name: it’s}]", "curly quotes", 0},
		{"--tenants", "tenants: [{name: a, keys: [], models: [„m“]}]", "line 1: curly quotes", 1},
		{"--chat-template", "\n", "chat template is empty", 2},
		{"--chat-template", "a", "chat template is empty", 0},
	} {
		args := []string{"--http=127.0.0.1:0", "--admin=127.0.0.1:0", "--grpc=127.0.0.1:0", c.flag, writeConfig(t, c.text)}
		options, err := parseServe(args...)
		if err != nil {
			t.Fatal(err)
		}
		core, logs := observer.New(zap.WarnLevel)
		router, err := StartRouter(options, zap.New(core))
		if err != nil {
			t.Fatal(err)
		}
		router.Reload(func() (ServeOptions, error) { return parseServe(args...) })
		router.Close()
		said := ""
		for _, entry := range logs.All() {
			said += fmt.Sprintln(entry.Message, entry.ContextMap())
		}
		if strings.Count(said, c.want) != c.times {
			t.Errorf("%s with %q: want %q %d times in:\n%s", c.flag, c.text, c.want, c.times, said)
		}
	}
}

func TestAPickerThatAdmitsAnyCallerOffLoopbackIsWarnedOf(t *testing.T) {
	// The port is out of range, so nothing is opened.
	for flags, want := range map[string]int{
		"--ext-proc=:99999":                                                    1,
		"--ext-proc=[::]:99999 --ext-proc-self-signed":                         1,
		"--ext-proc=127.0.0.1:99999":                                           0,
		"--ext-proc=:99999 --ext-proc-self-signed --ext-proc-client-ca=ca.pem": 0,
	} {
		options, err := parseServe(strings.Fields("--http=127.0.0.1:0 --admin=127.0.0.1:0 --grpc=127.0.0.1:0 " + flags)...)
		if err != nil {
			t.Fatal(err)
		}
		core, logs := observer.New(zap.WarnLevel)
		_, err = StartRouter(options, zap.New(core))
		if got := logs.FilterMessageSnippet("--ext-proc-client-ca").Len(); got != want || !strings.Contains(fmt.Sprint(err), "99999") {
			t.Errorf("%s: %d warnings, want %d; it ended with %v", flags, got, want, err)
		}
	}
}
