package helm

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"
)

func TestComposeFileIsValidAndItsCommandsServe(t *testing.T) {
	config := start(t, tool(t, "docker-compose"), []string{"--file=../../deploy/compose.yaml", "config", "--format=json"}, []string{"HOME=" + t.TempDir()})
	var project struct {
		Services map[string]struct{ Command []string }
	}
	check(t, json.Unmarshal([]byte(config.succeed(t)), &project))

	client, admin := freeAddress(t, "127.0.0.1"), freeAddress(t, "127.0.0.1")
	moves := []string{":8080", client, ":8081", admin, "/var/lib/kvrouter", t.TempDir()}
	run := func(command []string, moves ...string) *process {
		line := strings.NewReplacer(moves...).Replace(strings.Join(command, " "))
		if strings.Count(line, "://") != strings.Count(line, "://127.0.0.1:") {
			t.Fatalf("%s names a host that is not a service", line)
		}
		return start(t, binary, strings.Fields(line), []string{"KVROUTER_GRPC=" + freeAddress(t, "127.0.0.1")})
	}
	for name, service := range project.Services {
		if name != "router" {
			address := freeAddress(t, "127.0.0.1")
			run(service.Command, ":8000", address)
			moves = append(moves, name+":8000", address)
		}
	}
	run(project.Services["router"].Command, moves...).waitUntilServes(t, http.DefaultClient, "http://"+admin+"/readyz", "")
	eventually(t, "an answer", func() bool {
		status, _ := call(http.DefaultClient, "http://"+client+"/v1/completions", "", `{"model":"demo","prompt":"Hello"}`)
		return status == http.StatusOK
	})
}
