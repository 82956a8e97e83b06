// Package gateway tests the endpoint picker. The Go tests put a stand-in for Envoy in front of simulated workers.
// The Python tests, which "make test-gateway" runs, put the real Envoy in front of real vLLM.
package gateway
