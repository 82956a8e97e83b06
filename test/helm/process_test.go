package helm

import (
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/sim/ports"
)

const (
	chart    = "../../deploy/helm/kvrouter"
	binary   = "../../bin/kvrouter"
	patience = time.Minute
)

// tool returns the path of a program that "make test-helm" installs, and skips the test without it.
func tool(t *testing.T, name string) string {
	t.Helper()
	folder := os.Getenv("KVROUTER_KUBERNETES_BIN")
	if folder == "" {
		t.Skip(`needs the programs that "make test-helm" installs`)
	}
	return filepath.Join(folder, name)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func writeFile(t *testing.T, path, text string) string {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o700))
	check(t, os.WriteFile(path+".new", []byte(text), 0o600))
	check(t, os.Rename(path+".new", path))
	return path
}

func freeAddress(t *testing.T, host string) string {
	t.Helper()
	port, free, err := ports.Reserve(host, 1)
	check(t, err)
	t.Cleanup(free)
	return net.JoinHostPort(host, strconv.Itoa(port))
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited %v for %s", patience, what)
		}
	}
}

// process is a child that ends with its test. If that fails, the end of its output is shown.
type process struct {
	command *exec.Cmd
	log     string
	ended   chan struct{}
}

func start(t *testing.T, path string, args, env []string) *process {
	t.Helper()
	return startCommand(t, exec.Command(path, args...), env)
}

func startCommand(t *testing.T, command *exec.Cmd, env []string) *process {
	t.Helper()
	p := &process{command: command, log: filepath.Join(t.TempDir(), "log"), ended: make(chan struct{})}
	output, err := os.Create(p.log)
	check(t, err)
	defer output.Close()
	p.command.Env = append([]string{"HF_HUB_OFFLINE=1"}, env...)
	p.command.Stdout, p.command.Stderr = output, output
	check(t, p.command.Start())
	go func() {
		_ = p.command.Wait()
		close(p.ended)
	}()
	t.Cleanup(func() {
		_ = p.command.Process.Kill()
		<-p.ended
		if text := p.output(); t.Failed() {
			t.Logf("%s %s:\n%s", filepath.Base(command.Path), strings.Join(command.Args[1:], " "), text[max(0, len(text)-2000):])
		}
	})
	return p
}

func (p *process) output() string {
	text, _ := os.ReadFile(p.log)
	return string(text)
}

// succeed waits for the process to end, and fails the test unless its status is 0.
func (p *process) succeed(t *testing.T) string {
	t.Helper()
	select {
	case <-p.ended:
	case <-time.After(patience):
		t.Fatalf("%v has not ended", p.command.Args)
	}
	if !p.command.ProcessState.Success() {
		t.Fatalf("%v: %v", p.command.Args, p.command.ProcessState)
	}
	return p.output()
}

func (p *process) terminate(t *testing.T) {
	t.Helper()
	check(t, p.command.Process.Signal(syscall.SIGTERM))
	p.succeed(t)
}

// waitUntilServes waits for a 200, and fails at once if the process ends first.
func (p *process) waitUntilServes(t *testing.T, client *http.Client, url, token string) {
	t.Helper()
	eventually(t, url, func() bool {
		select {
		case <-p.ended:
			t.Fatalf("%v: %v", p.command.Args, p.command.ProcessState)
		default:
		}
		status, _ := call(client, url, token, "")
		return status == http.StatusOK
	})
}

// call posts JSON, or gets if there is no body. A status of 0 means no answer.
func call(client *http.Client, url, token, body string) (int, string) {
	method := http.MethodPost
	if body == "" {
		method = http.MethodGet
	}
	request, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		return 0, err.Error()
	}
	request.Header.Set("Content-Type", "application/json")
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := client.Do(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	if err != nil {
		return 0, err.Error()
	}
	return response.StatusCode, string(reply)
}
