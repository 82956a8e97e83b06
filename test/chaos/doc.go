// Package chaos kills real routers, agents, workers and NATS servers under load, on loopback.
// Its test has the build tag chaos; run it with make test-chaos.
package chaos
