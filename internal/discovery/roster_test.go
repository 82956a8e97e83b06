package discovery

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/kvrouter/kvrouter/internal/worker"
)

func pod(name, host string, c condition) endpoint {
	return endpoint{worker.Spec{Name: name, URL: "http://" + host + ":80"}, c}
}

func requireEntries(t *testing.T, r roster, when, want string) {
	t.Helper()
	entries, got := r.entries(), []string{}
	for _, id := range slices.Sorted(maps.Keys(entries)) {
		got = append(got, id+map[bool]string{true: "/draining"}[entries[id].draining])
	}
	if fmt.Sprint(got) != want {
		t.Errorf("%s: the workers are %v, want %s", when, got, want)
	}
}

func TestOnlyAGoodListRemovesAWorker(t *testing.T) {
	l := &listing{}
	a, b, c := pod("a", "1", ready), pod("b", "2", ready), pod("c", "3", ready)
	for _, step := range []struct {
		when   string
		answer []endpoint
		err    error
		want   string
	}{
		{"one is starting", []endpoint{a, b, pod("c", "3", unready)}, nil, "[a b]"},
		{"one turns unready", []endpoint{a, pod("b", "2", unready), c}, nil, "[a b/draining c]"},
		{"none is ready", []endpoint{pod("a", "1", terminating), pod("b", "2", unready), pod("c", "3", unready)}, nil, "[a/draining b c]"},
		{"an outage", nil, errors.New("down"), "[a/draining b c]"},
		{"an empty answer", nil, nil, "[b c]"},
		{"a good one", []endpoint{c}, nil, "[c]"},
	} {
		l.take(step.answer, step.err)
		requireEntries(t, roster{l}, step.when, step.want)
	}
	everyOne := func(worker.Spec) bool { return true }
	if l.drop(everyOne) {
		t.Error("a listed worker was dropped for not answering")
	}
	l.take(nil, nil)
	l.drop(everyOne)
	requireEntries(t, roster{l}, "the left-over one is gone", "[]")
}

func TestAnEngineThatSeveralSourcesListIsOneWorker(t *testing.T) {
	settings, first, second := &listing{deliberate: true}, &listing{}, &listing{}
	r := roster{settings, first, second}
	settings.take([]endpoint{pod("mine", "1", ready)}, nil)
	first.take([]endpoint{pod("a", "1", ready), pod("b", "2", ready)}, nil)
	second.take([]endpoint{pod("b", "2", ready), pod("b", "3", ready)}, nil)
	requireEntries(t, r, "at first", "[3:80 b mine]")
	settings.take(nil, nil)
	requireEntries(t, r, "with none in the settings", "[3:80 a b]")
	first.take(nil, nil)
	second.take([]endpoint{pod("b", "2", terminating)}, nil)
	requireEntries(t, r, "left over in one, and terminating in another", "[a b/draining]")
}
