// Package upgrade sets the latest release's binary, clients and examples against this code, as real processes on loopback.
// Its tests have the build tag upgrade; run them with make test-upgrade.
package upgrade
