package app

import (
	"net/http/httptest"
	"os"
	"testing"
	"time"
)

// pacedClient takes a mebibyte before each deadline passes.
type pacedClient struct {
	*httptest.ResponseRecorder
	allowance int
}

func (c *pacedClient) SetWriteDeadline(time.Time) error {
	c.allowance = 1 << 20
	return nil
}

func (c *pacedClient) Write(data []byte) (int, error) {
	if c.allowance -= len(data); c.allowance < 0 {
		return 0, os.ErrDeadlineExceeded
	}
	return c.ResponseRecorder.Write(data)
}

func TestAnAdminClientThatKeepsReadingGetsAllOfALongAnswer(t *testing.T) {
	const size = 3<<20 + 1
	client := &pacedClient{ResponseRecorder: httptest.NewRecorder()}
	if n, err := (timedWriter{client, time.Minute}).Write(make([]byte, size)); n != size || err != nil || client.Body.Len() != size {
		t.Errorf("%d bytes were written and %d came: %v", n, client.Body.Len(), err)
	}
}
