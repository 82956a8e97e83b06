package demo

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/scheduler"
)

func TestTheDemoBeatsRoundRobinResumesAStreamAndItsCurlLineWorks(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	output, input := io.Pipe()
	ended := make(chan error, 1)
	go func() {
		ended <- Run(ctx, input, onFreePorts)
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
	parts := regexp.MustCompile(`(\S+) writes +(.*)\n +(\S+) is killed\n +(\S+) goes on +\.\.\.(.*)\n(?s:.*)its 24 tokens are the same`).FindStringSubmatch(printed)
	if parts == nil || parts[1] != parts[3] || parts[1] == parts[4] || len(strings.Fields(parts[2]+parts[5])) != answerTokens {
		t.Errorf("the answer does not pass whole from the killed worker to another:\n%s", printed)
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

func TestTheDemoFailsIfTheAnswerDoesNotGoOn(t *testing.T) {
	var f fleet
	defer f.close()
	if err := f.start(t.Context(), scheduler.PolicyCost, onFreePorts); err != nil {
		t.Fatal(err)
	}
	for id, worker := range f.workers {
		if id != "worker-1" {
			worker.Kill()
		}
	}
	var printed strings.Builder
	if _, err := killInMidStream(t.Context(), &printed, &f); err == nil || !strings.Contains(err.Error(), "ended with an error") || printed.Len() > 0 {
		t.Errorf("with no other worker left, got %v after printing %q", err, printed.String())
	}
}

// stopper ends a context when the demo announces its second part, just before a request.
type stopper context.CancelCauseFunc

func (stop stopper) Write(text []byte) (int, error) {
	if strings.Contains(string(text), "A worker dies") {
		stop(errors.New("terminated"))
	}
	return len(text), nil
}

func TestASignalInMidTrafficIsNoFailure(t *testing.T) {
	ctx, stop := context.WithCancelCause(t.Context())
	defer stop(nil)
	if err := Run(ctx, stopper(stop), onFreePorts); err != nil {
		t.Error(err)
	}
}
