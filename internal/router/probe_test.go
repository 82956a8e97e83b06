package router

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

func TestALargeFleetProbesAWorkerAtOnceWhenItsAgentFallsSilent(t *testing.T) {
	probed := make(chan struct{}, 1)
	engine := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		select {
		case probed <- struct{}{}:
		default:
		}
	}))
	defer engine.Close()
	b := newBench(t, scheduler.Config{})
	beatAll := func() {
		for i := range 600 {
			b.Members.Heartbeat(worker.Status{
				Info:  worker.Info{ID: fmt.Sprint(i), URL: b.url, Engine: "vllm", Model: "m", BlockSize: 16},
				Agent: fmt.Sprint("agent ", i), Ranks: []worker.Rank{{Epoch: 1}},
			})
		}
	}
	beatAll()
	b.Members.Heartbeat(worker.Status{
		Info: worker.Info{ID: "silent", URL: engine.URL, Engine: "vllm", Model: "m", BlockSize: 16}, Agent: "agent", Ranks: []worker.Rank{{Epoch: 1}},
	})
	b.elapsed.Add(int64(monitor.SilenceLimit + time.Second))
	beatAll()
	b.sweep(b.now())
	select {
	case <-probed:
	case <-time.After(time.Minute):
		t.Error("the worker was not probed")
	}
}
