package e2e

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/app"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestAFailedReloadAndASourceThatIsDownAreListedWithTheirCause(t *testing.T) {
	t.Parallel()
	list := replaceKeyFile(t, filepath.Join(t.TempDir(), "workers"), rig.Worker(t, sim.Config{Name: "a"}).Spec())
	r := rig.Start(t, "--discover", "file://"+list)
	r.AwaitWorkers(1)
	expect := func(words ...string) {
		t.Helper()
		rig.Eventually(t, "the router's problems are "+strings.Join(words, ", "), func() bool {
			var listed pb.ListWorkersResponse
			r.Call(http.MethodGet, "/v1/router/workers", nil, &listed)
			matches := len(listed.RouterProblems) == len(words)
			for i, p := range listed.RouterProblems {
				matches = matches && strings.Contains(p.Kind+": "+p.Cause, words[i])
			}
			return matches
		})
	}
	expect()
	if err := os.Rename(list, list+".away"); err != nil {
		t.Fatal(err)
	}
	expect("discovery_down: file://" + list)
	if err := os.Rename(list+".away", list); err != nil {
		t.Fatal(err)
	}
	r.Reload(func() (app.ServeOptions, error) { return app.ServeOptions{}, errors.New("line 3 is \xffwrong") })
	expect("reload_failed: older settings are in force: line 3")
	if headline := stateOfPage(t, r, "").Headline; headline.Tone != "caution" || !strings.Contains(headline.Text, "reload_failed") {
		t.Errorf("the headline is %v", headline)
	}
}
