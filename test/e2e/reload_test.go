package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/kvrouter/kvrouter/internal/app"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func reload(router *rig.Router, flags ...string) {
	router.Reload(func() (options app.ServeOptions, err error) {
		_, err = app.Parse(&options, flags)
		return options, err
	})
}

func TestAReloadTakesAllOfTheWorkersAndModelsOrNone(t *testing.T) {
	t.Parallel()
	w, dir := rig.Workers(t, 2, sim.Config{}), t.TempDir()
	config, chat := filepath.Join(dir, "config.yaml"), rig.Chat("chat", "Hello")
	only := func(w *sim.Server) string { return fmt.Sprintf("workers: [%q]", w.Spec()) }
	saveText(t, config, only(w[0]), "models: [{name: demo, aliases: [old]}]")
	router := rig.Start(t, "--config", config)
	router.AwaitReady()
	stop := keepAsking(t, router)

	saveText(t, filepath.Join(dir, "short.jinja"), "{{ messages[0].content }}")
	saveText(t, config, only(w[1]), "models: [{name: demo, aliases: [chat]}]", "queue-length: 7")
	reload(router, "--config", config)
	awaitIDs(t, "b", router)
	router.Served(openai.Chat, chat)
	requireAnswer(t, router.Post(openai.Chat, rig.Chat("old", "Hello")), http.StatusNotFound, "old")
	if said := rig.Text(router.Logs.FilterMessageSnippet("need a restart").All()); !strings.Contains(said, "queue-length") {
		t.Errorf("the log does not name the setting that was left: %s", said)
	}

	for _, lines := range [][]string{
		{only(w[0]), "models: [{name: demo, chat-template: /missing.jinja}]"},
		{"workers: [gpu-1]", "models: []"},
		{only(w[0]), "models: ["},
		{},
	} {
		saveText(t, config, lines...)
		reload(router, "--config", config)
		if specs := router.Discovery.Specs(); len(specs) != 1 || specs[0].Name != "b" {
			t.Errorf("after %q, the workers are %v", lines, specs)
		}
		router.Served(openai.Chat, chat)
	}
	for _, want := range []string{`reloads_total{outcome="failure"} 4`, `reloads_total{outcome="success"} 1`, "last_reload_successful 0"} {
		if !strings.Contains(router.Metrics(), want) {
			t.Errorf("the metrics lack %s", want)
		}
	}

	before := router.Query(chat.AsQuery()).PromptTokens
	saveText(t, config, only(w[1]), "models: [{name: demo, aliases: [chat], chat-template: short.jinja}]")
	reload(router, "--config", config)
	rig.Eventually(t, "the new template is in use", func() bool { return router.Query(chat.AsQuery()).PromptTokens < before })
	stop()
}

func TestRotatedLogsLoseAndSplitNoLine(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	w := rig.Workers(t, 1, sim.Config{})
	router := rig.Serve(t, w, "--request-log", dir+"/requests", "--record", dir+"/trace")
	const rounds, each = 3, 20
	for round := range rounds {
		for i := range each {
			router.Served(openai.Completions, completion(blocksOf(i, 1)))
		}
		for _, name := range []string{"/requests", "/trace"} {
			rig.Eventually(t, name+" is written", func() bool { return len(orPanic(os.ReadFile(dir+name))) > 0 })
			if err := os.Rename(dir+name, fmt.Sprint(dir, name, round)); err != nil {
				t.Fatal(err)
			}
		}
		reload(router, rig.Flags(w...)...)
	}
	router.Drain(0)
	for _, name := range []string{"/requests", "/trace"} {
		lines := 0
		for _, path := range orPanic(filepath.Glob(dir + name + "*")) {
			for line := range strings.Lines(string(orPanic(os.ReadFile(path)))) {
				if lines++; !json.Valid([]byte(line)) {
					t.Errorf("%s has the line %q", path, line)
				}
			}
		}
		if lines != rounds*each {
			t.Errorf("%s has %d lines in all", name, lines)
		}
	}
}

func reloadsOnSIGHUP(t *testing.T, binary string) {
	t.Parallel()
	w, nats, config := rig.Workers(t, 2, sim.Config{}), rig.StartNATS(t, server.Options{}), filepath.Join(t.TempDir(), "config.yaml")
	saveText(t, config, "workers: []")
	router := rig.RunRouter(t, binary, "--config", config, "--nats", nats.URL, "--drain-pause", "0s")
	agent := rig.Run(t, binary, "agent", "--nats", nats.URL, "--worker", w[0].Spec())
	agent.AwaitLine("following the engine")
	saveText(t, config, fmt.Sprintf("workers: [%q]", w[1].Spec()))
	agent.Signal(syscall.SIGHUP)
	router.Signal(syscall.SIGHUP)
	router.AwaitLine(`"worker":"b","url"`)
	for _, process := range []*rig.Process{agent, router.Process} {
		if process.Signal(syscall.SIGTERM); process.ExitCode() != 0 {
			t.Errorf("it ended with %d", process.ExitCode())
		}
	}
}
