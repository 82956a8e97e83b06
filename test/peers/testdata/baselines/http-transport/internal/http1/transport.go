package http1

import (
	"net"
	"net/http"
)

func New(standard *http.Transport) *http.Transport { return standard }

// The rest of the package still has to compile.
type conn struct {
	socket  net.Conn
	address string
}

func (c *conn) close() {}
