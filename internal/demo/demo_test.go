package demo

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/app"
)

func TestTheDemoBeatsRoundRobinAndItsCurlLineWorks(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	output, input := io.Pipe()
	ended := make(chan error, 1)
	go func() {
		ended <- Run(ctx, input, app.Ports{HTTP: "127.0.0.1:0", Admin: "127.0.0.1:0", GRPC: "127.0.0.1:0"}, true)
		input.Close()
	}()
	defer func() {
		if stop(); <-ended != nil {
			t.Error("the demo did not end cleanly")
		}
	}()
	printed := ""
	for lines := bufio.NewScanner(output); lines.Scan() && !strings.Contains(lines.Text(), "Ctrl-C"); {
		printed += lines.Text() + "\n"
	}
	rates := regexp.MustCompile(`(?s)round-robin +(\d+)%.*\(cost\) +(\d+)%.*curl -i (\S+) .* -d '(.*)'`).FindStringSubmatch(printed)
	if rates == nil {
		t.Fatalf("the demo printed:\n%s", printed)
	}
	baseline, _ := strconv.Atoi(rates[1])
	if routed, _ := strconv.Atoi(rates[2]); routed < baseline+10 {
		t.Errorf("the hit rate is %d%% against round-robin's %d%%", routed, baseline)
	}
	for _, wantsHit := range []bool{false, true} {
		response, err := http.Post(rates[3], "application/json", strings.NewReader(rates[4]))
		if err != nil {
			t.Fatal(err)
		}
		response.Body.Close()
		if cached := response.Header.Get("X-Kvrouter-Cached-Tokens"); response.StatusCode != http.StatusOK || (cached != "0") != wantsHit {
			t.Errorf("the curl line is answered %s, with %s tokens cached", response.Status, cached)
		}
	}
}
