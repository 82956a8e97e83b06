package main

import (
	"errors"
	"net/http/httptest"
	"testing"

	"github.com/kvrouter/kvrouter/internal/lora"
)

func find(t *testing.T, table, name string) (lora.Location, error) {
	server := httptest.NewServer(handler(table))
	defer server.Close()
	resolvers, err := lora.ParseResolvers([]string{server.URL + "/resolve"}, nil)
	if err != nil {
		t.Fatal(err)
	}
	return resolvers[0].Find(t.Context(), name)
}

func TestTheRouterUnderstandsEachAnswer(t *testing.T) {
	if found, err := find(t, "adapters.json", "acme/support"); err != nil || found.URI != "s3://adapters/acme/support/run-42" {
		t.Errorf("a known name gave %+v, %v", found, err)
	}
	if _, err := find(t, "adapters.json", "other"); !errors.Is(err, lora.ErrUnknown) {
		t.Errorf("an unknown name gave %v", err)
	}
	if _, err := find(t, "missing.json", "sql"); err == nil || errors.Is(err, lora.ErrUnknown) {
		t.Errorf("a missing table gave %v", err)
	}
}
