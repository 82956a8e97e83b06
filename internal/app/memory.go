package app

import (
	"os"
	"runtime/debug"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/dustin/go-humanize"
	"go.uber.org/zap"
)

// FollowMemoryLimit has the garbage collector keep the process within its container's limit, unless GOMEMLIMIT is set.
func FollowMemoryLimit(log *zap.Logger) {
	if _, err := memlimit.Set(); err != nil {
		log.Debug("no container's memory limit is known", zap.Error(err))
	}
}

// routerGCPercent is half of Go's default. Most of a router's heap is tables with no pointers, so a collection is cheap for its size.
const routerGCPercent = 50

// CollectSooner sets the garbage collector's pace for a router, unless GOGC is set.
func CollectSooner() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(routerGCPercent)
	}
}

// fitBudget lowers the byte budget to what the process's memory limit has room for.
func (o *ServeOptions) fitBudget(log *zap.Logger) {
	limit := debug.SetMemoryLimit(-1)
	if fitting := max(Bytes(limit/4), o.MaxBodyBytes); fitting < o.MaxBytesInFlight {
		o.MaxBytesInFlight = fitting
		log.Info("--max-bytes-in-flight is lowered to fit the memory limit",
			zap.String("max_bytes_in_flight", humanize.IBytes(uint64(fitting))), zap.String("memory_limit", humanize.IBytes(uint64(limit))))
	}
}
