//go:build !linux || !(amd64 || arm64)

package socket

import "net"

func quicken(conn net.Conn) net.Conn { return conn }
