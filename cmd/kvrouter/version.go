package main

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"
)

// version is set by "make dist". Other builds take theirs from the Go toolchain.
var version string

type versionCommand struct{}

// Run prints the version.
func (versionCommand) Run() error {
	built := "(devel)"
	if info, ok := debug.ReadBuildInfo(); ok {
		built = cmp.Or(info.Main.Version, built)
	}
	_, err := fmt.Printf("kvrouter %s %s %s/%s\n", cmp.Or(version, built), runtime.Version(), runtime.GOOS, runtime.GOARCH)
	return err
}
