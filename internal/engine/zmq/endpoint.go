package zmq

import (
	"fmt"
	"net"
	"strings"
)

// splitEndpoint turns an endpoint into the network and address of package net.
func splitEndpoint(endpoint string) (network, address string, err error) {
	if path, ok := strings.CutPrefix(endpoint, "ipc://"); ok && path != "" {
		return "unix", path, nil
	}
	if hostPort, ok := strings.CutPrefix(endpoint, "tcp://"); ok {
		if host, port, err := net.SplitHostPort(hostPort); err == nil && host != "" && port != "" {
			return "tcp", hostPort, nil
		}
	}
	return "", "", fmt.Errorf("zmq: bad endpoint %q: want tcp://HOST:PORT, tcp://[IPV6]:PORT or ipc://PATH", endpoint)
}

func dialAddress(endpoint string) (network, address string, err error) {
	network, address, err = splitEndpoint(endpoint)
	if network == "tcp" && strings.Contains(address, "*") {
		return "", "", fmt.Errorf("zmq: cannot connect to %q: replace * with the engine's host or port", endpoint)
	}
	return network, address, err
}

// listenAddress reads * as every interface, or as any free port.
func listenAddress(endpoint string) (network, address string, err error) {
	network, address, err = splitEndpoint(endpoint)
	if network == "tcp" {
		address = strings.Replace(strings.TrimPrefix(address, "*"), ":*", ":0", 1)
	}
	return network, address, err
}

func endpointOf(address net.Addr) string {
	if address.Network() == "unix" {
		return "ipc://" + address.String()
	}
	return "tcp://" + address.String()
}
