// Package helm tests the chart and the Compose file without running a container. It installs the chart into a real
// API server on loopback, and starts the real binary the way that each stored pod says. Run it with "make test-helm".
package helm
