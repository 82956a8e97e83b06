package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/kvrouter/kvrouter/internal/app"
	"github.com/kvrouter/kvrouter/internal/lora/loratest"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// manual is a fleet on loopback that stands in for the hosts, files and bucket that the docs name.
type manual struct {
	router   *rig.Router
	standIns []string // in pairs: what the docs say, and what to run with
}

// startManual also puts the binary on the PATH, and moves to a folder of its own.
func startManual(t *testing.T) manual {
	t.Setenv("PATH", filepath.Dir(buildAsKvrouter(t))+":"+os.Getenv("PATH"))
	s3, dir := loratest.NewS3(t), t.TempDir()
	s3.Put("customers/acme", loratest.Files(sim.DefaultModel, "w"))
	s3.Put("support/v1", loratest.Files(sim.DefaultModel, "1"))
	s3.Put("support/v2", loratest.Files(sim.DefaultModel, "2"))
	for name, value := range s3.Env() {
		t.Setenv(name, value)
	}
	loratest.Write(t, dir, map[string][]byte{"nats-token": []byte("secret"), "trace.jsonl": overloadingTrace()})
	t.Chdir(dir)

	one, two := rig.Worker(t, sim.Config{}), rig.Worker(t, sim.Config{})
	router := rig.Serve(t, []*sim.Server{rig.Worker(t, sim.Config{Name: "gpu-7"})})
	nats := rig.StartNATS(t, server.Options{}).URL
	return manual{router, []string{
		"http://gpu-1:8000", one.URL(), "http://127.0.0.1:8000", one.URL(), "http://10.0.0.7:8000", one.URL(),
		"http://gpu-2:8000", two.URL(), "events=tcp://gpu-2:5557", regexp.MustCompile(`events=[^,]+`).FindString(two.Spec()),
		"nats://router:4222", nats, "nats://nats-0:4222", nats, "nats://nats-1:4222", nats, "nats://nats-2:4222", nats,
		"0.0.0.0:4222", rig.AnyPort, "127.0.0.1:8080", router.Ports.HTTP, "127.0.0.1:8081", router.Ports.Admin,
		"s3://adapters/", "s3://" + loratest.Bucket + "/", "/var/lib/kvrouter", "state",
		"HuggingFaceTB/SmolLM2-135M-Instruct", "builtin", "[WORKER_ID...]", "gpu-7",
		"Qwen/Qwen3-8B=", sim.DefaultModel + "=",
		"--limit 2000", "--limit 3", "curl ", "curl --fail-with-body --noproxy '*' ",
	}}
}

// overloadingTrace has enough work for a search of the capacity of eight workers. Its requests
// are few and long, since a plot replays them dozens of times, under the race detector.
func overloadingTrace() (trace []byte) {
	for i := range 200 {
		trace = fmt.Appendf(trace, `{"timestamp":%d,"input_length":8192,"output_length":4,"hash_ids":[0`, 100*i)
		for block := 1; block < 16; block++ {
			trace = fmt.Appendf(trace, ",%d", 16*i+block)
		}
		trace = append(trace, "]}\n"...)
	}
	return trace
}

func buildAsKvrouter(t *testing.T) string {
	built := rig.Build(t, rig.Command)
	named := filepath.Join(filepath.Dir(built), "kvrouter")
	if err := os.Rename(built, named); err != nil {
		t.Fatal(err)
	}
	return named
}

// localized refuses an address that has no stand-in, so that no command leaves the test's own servers.
func (m manual) localized(t *testing.T, command string) string {
	rest := command
	for pair := range slices.Chunk(m.standIns, 2) {
		rest = strings.ReplaceAll(rest, pair[0], "")
	}
	if address := regexp.MustCompile(`\w:\d{2,5}\b|\w+://\w\S*`).FindString(rest); address != "" {
		t.Fatalf("startManual has no stand-in for %s in: %s", address, command)
	}
	return strings.NewReplacer(m.standIns...).Replace(command)
}

// run requires a command to succeed. One that serves must start, and end cleanly on Ctrl-C.
func (m manual) run(t *testing.T, command string) {
	command = m.localized(t, command)
	var process *rig.Process
	switch strings.Fields(command)[1] {
	case "serve":
		process = rig.Run(t, "sh", "-c", "export KVROUTER_HTTP=$0 KVROUTER_ADMIN=$0 KVROUTER_GRPC=$0; exec "+command, rig.AnyPort)
		process.AwaitLine("\tready")
		process.Signal(syscall.SIGINT)
	case "agent":
		process = rig.Run(t, "sh", "-c", "exec "+command)
		process.AwaitLine("following the engine")
		process.Signal(syscall.SIGINT)
	default:
		process = rig.Run(t, "sh", "-c", "export KVROUTER_ADMIN=$0; "+command, m.router.Ports.Admin)
	}
	if code := process.ExitCode(); code != 0 {
		t.Errorf("%s ended with %d", command, code)
	}
}

// The API pages, the demo and the chart have tests of their own.
func TestTheManualsCommandsRun(t *testing.T) {
	if _, err := exec.LookPath("curl"); err != nil {
		t.Skip("curl is not installed")
	}
	text := read(t, root+"/README.md")
	for _, page := range []string{"adapters", "configuration", "operations", "replay", "rollouts", "routing", "security", "state", "tokenization", "troubleshooting"} {
		text += read(t, root+"/docs/"+page+".md")
	}
	m, ran := startManual(t), 0
	ours := regexp.MustCompile(`(?m)^(?:\$ )?((?:kvrouter|curl|echo) .*)`)
	for _, block := range shellBlock.FindAllStringSubmatch(text, -1) {
		for _, command := range ours.FindAllStringSubmatch(strings.NewReplacer("\\\n", " ", "|\n", "| ").Replace(block[1]), -1) {
			if !strings.HasPrefix(command[1], "kvrouter demo") {
				t.Run(fmt.Sprint(ran), func(t *testing.T) { m.run(t, command[1]) })
				ran++
			}
		}
	}
	if ran < 15 {
		t.Errorf("only %d commands were found", ran)
	}
}

func firstYAML(t *testing.T, page string) string {
	block := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindStringSubmatch(read(t, root+"/docs/"+page))
	if block == nil {
		t.Fatalf("%s has no YAML", page)
	}
	return block[1]
}

func TestTheManualsFilesAreRead(t *testing.T) {
	dir := t.TempDir()
	loratest.Write(t, dir, map[string][]byte{"config": []byte(firstYAML(t, "configuration.md"))})
	var options app.ServeOptions
	if _, err := app.Parse(&options, []string{"--config", dir + "/config"}); err != nil || len(options.Models) == 0 {
		t.Errorf("the config file gives %v: %v", options.Models, err)
	}
	if entries, err := readAdapterFile(strings.NewReader(firstYAML(t, "adapters.md")), dir); err != nil || len(entries) == 0 {
		t.Errorf("the adapter file gives %v: %v", entries, err)
	}
}
