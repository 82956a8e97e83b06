//go:build upgrade

package upgrade

import (
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestRoutersFirstAndBack(t *testing.T) {
	t.Parallel()
	f := startReplicas(t)
	f.replaceRouters(current)
	f.replaceAgents(current)
	useNewRecords(f)
	f.replaceAgents(release)
	f.replaceRouters(release)
	checkNewRecordsOutlastTheRollback(f)
	f.finish()
}

func TestAgentsFirstAndBack(t *testing.T) {
	t.Parallel()
	f := startReplicas(t)
	f.replaceAgents(current)
	f.replaceRouters(current)
	f.replaceRouters(release)
	f.replaceAgents(release)
	f.finish()
}

func TestReplicasThatRunTheirOwnAgentsAndBack(t *testing.T) {
	t.Parallel()
	f := startReplicasWithWorkers(t)
	f.replaceRouters(current)
	f.replaceRouters(release)
	f.finish()
}

func TestASingleRouterAndBack(t *testing.T) {
	t.Parallel()
	f := startSingleRouter(t)
	f.replaceRouters(current)
	f.replaceAgents(current)
	useNewRecords(f)
	f.replaceRouters(release)
	f.replaceAgents(release)
	checkNewRecordsOutlastTheRollback(f)
	f.finish()
}

// useNewRecords applies the release's list of adapters, and then stores what the release does not know.
func useNewRecords(f *fleet) {
	r := f.routers[0]
	r.command("lora apply --prune --file", writeFile(f.t, f.registry.exported))
	f.registry.check(f.routers)
	r.command("alias set chat demo=1 " + adapterName + "=1")
	addAdapter(f.t, r, "acme/other", "canary", "--canary", "10")
}

// checkNewRecordsOutlastTheRollback has the release add a version, and upgrades one router again.
func checkNewRecordsOutlastTheRollback(f *fleet) {
	r := f.routers[0]
	addAdapter(f.t, r, adapterName, "added after the rollback")
	f.registry = &registry{f.t, r.command("lora export"), histories(r)}
	f.replaceRouter(0, current)
	r = f.routers[0]
	r.Served(openai.Chat, rig.Chat("chat", "Hello"))
	if list := r.command("lora list --json"); !strings.Contains(list, `"percent": 10`) {
		f.t.Error("the canary is gone: ", list)
	}
}
