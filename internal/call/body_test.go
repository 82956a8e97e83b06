package call

import (
	"errors"
	"io"
	"net/http"
	"testing"

	"github.com/kvrouter/kvrouter/internal/openai"
)

func TestNoTransportCanReadABodyOnceItsCallHasEnded(t *testing.T) {
	body, err := openai.Parse(openai.Completions, []byte(`{"prompt":"Hello"}`))
	if err != nil {
		t.Fatal(err)
	}
	c := new(Gate).Begin(Client, "id", "")
	c.request.Body = body
	legs := []*http.Request{{Header: http.Header{}}, {Header: http.Header{}}}
	for _, leg := range legs {
		c.setBody(leg, &openai.Edits{})
		if _, err := io.ReadFull(leg.Body, make([]byte, 2)); err != nil {
			t.Fatal(err)
		}
	}
	c.End(http.StatusOK, "")
	for _, leg := range legs {
		if rest, err := io.ReadAll(leg.Body); len(rest) > 0 || !errors.Is(err, http.ErrBodyReadAfterClose) {
			t.Errorf("read %q, %v", rest, err)
		}
	}
}
