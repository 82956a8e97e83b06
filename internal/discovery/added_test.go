package discovery

import (
	"context"
	"strings"
	"testing"

	"go.uber.org/zap"
)

// scriptedStore answers what a test sets, as one server of a cluster may.
type scriptedStore struct {
	Store
	value    string
	revision uint64
}

func (s *scriptedStore) Get(context.Context) ([]byte, uint64, error) {
	return []byte(s.value), s.revision, nil
}

func (s *scriptedStore) Put(_ context.Context, value []byte, revision uint64) error {
	s.value, s.revision = string(value), revision+1
	return nil
}

func TestOnlyASoundAndCurrentListReplacesTheKnownOne(t *testing.T) {
	const known = `{"format":1,"serial":"5","workers":["http://a:1","http://b:1,key-of-a-later-release=x"]}`
	store, latest := &scriptedStore{}, ""
	added := newAddedWorkers(Config{Store: store, Log: zap.NewNop()}, func(list []endpoint, _ error) { latest = describe(list, nil) })
	for _, step := range []struct{ when, value, stored, err string }{
		{"it has no serial", `{"format":1,"workers":["http://a:1"]}`, `{"format":1,"workers":["http://a:1"]}`, ""},
		{"it has changed", known, known, ""},
		{"the store has gone back", `{"format":1,"serial":"4","workers":[]}`, known, ""},
		{"the value is damaged", `{"format":1,"wor`, known, ""},
		{"a later release wrote it", `{"format":2,"workers":{}}`, `{"format":2,"workers":{}}`, "upgrade this one"},
	} {
		store.value = step.value
		err := added.change(t.Context(), func(texts []string) ([]string, error) { return texts, nil })
		if latest != "[http://a:1]" || store.value != step.stored || (err != nil) != (step.err != "") || err != nil && !strings.Contains(err.Error(), step.err) {
			t.Errorf("%s: the workers are %s, the store has %s, and the error is %v", step.when, latest, store.value, err)
		}
	}
}
