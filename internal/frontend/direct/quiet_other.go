//go:build !unix

package direct

import "net"

const canTellIfQuiet = false

func isQuiet(net.Conn) bool { return false }
