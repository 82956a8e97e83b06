// Package scale measures a router in front of a large fleet; run it with make bench-scale.
//
// The router runs in the benchmark's process, so that the heap there is its own. NATS and
// the workers' stand-ins run in a child process, and speak the agents' real protocol.
// The benchmark of replicas runs each as a process of its own.
package scale
