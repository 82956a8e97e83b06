//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	startTimeout = 2 * time.Minute
	// settleTime lets a router finish with the cache events of a case before its CPU time is read.
	settleTime = 50 * time.Millisecond
)

// quietEnvironment is all that a router inherits: no credentials, no downloads and no telemetry.
var quietEnvironment = []string{
	"PATH=" + os.Getenv("PATH"), "DO_NOT_TRACK=1", "HF_HUB_OFFLINE=1", "HF_HUB_DISABLE_TELEMETRY=1",
	"VLLM_NO_USAGE_STATS=1", "OTEL_SDK_DISABLED=true", "AWS_EC2_METADATA_DISABLED=true",
}

// A turn is one fresh router with its workers.
type turn struct {
	*bench
	name        string
	scratch     string
	fleet       *fleet
	routerCores string      // as taskset lists them
	router      *os.Process // nil if there is no router
	// alive ends when any of the turn's processes does.
	alive context.Context
	end   context.CancelCauseFunc
	undo  []func()

	profiles int
}

func (b *bench) newTurn(ctx context.Context, name string) (t *turn, err error) {
	t = &turn{bench: b, name: name, routerCores: strconv.Itoa(b.routerCore)}
	if t.scratch, err = os.MkdirTemp("", "peers-"); err != nil {
		return nil, err
	}
	t.alive, t.end = context.WithCancelCause(ctx)
	t.onClose(func() { _ = os.RemoveAll(t.scratch) }) // the system clears what is left
	return t, os.MkdirAll(filepath.Join(b.dir, "logs"), 0o755)
}

func (t *turn) onClose(undo func()) { t.undo = append(t.undo, undo) }

func (t *turn) close() {
	t.end(nil)
	for i := len(t.undo) - 1; i >= 0; i-- {
		t.undo[i]()
	}
}

var notInFileNames = regexp.MustCompile(`[^\w.]+`)

func (t *turn) logPath(suffix string) string {
	return filepath.Join(t.dir, "logs", notInFileNames.ReplaceAllString(t.name+" "+suffix, "-"))
}

// startRouter starts the process that is measured.
func (t *turn) startRouter(environment []string, command ...string) (err error) {
	t.router, err = t.startOnRouterCore("router", environment, command...)
	return err
}

func (t *turn) startOnRouterCore(role string, environment []string, command ...string) (*os.Process, error) {
	return t.start(role, environment, append([]string{"taskset", "--cpu-list", t.routerCores}, command...)...)
}

// start runs a program on this process's core until the turn closes.
func (t *turn) start(role string, environment []string, command ...string) (*os.Process, error) {
	log, err := os.Create(t.logPath(role + ".log"))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	child := exec.Command(command[0], command[1:]...)
	child.Env = append(append([]string{"HOME=" + t.scratch, "TMPDIR=" + t.scratch}, quietEnvironment...), environment...)
	child.Stdout, child.Stderr = log, log
	child.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := child.Start(); err != nil {
		return nil, err
	}
	ended := make(chan struct{})
	go func() {
		t.end(fmt.Errorf("its %s ended (%w); see %s", role, cmp.Or(child.Wait(), errors.New("exit status 0")), log.Name()))
		close(ended)
	}()
	t.onClose(func() {
		_ = child.Process.Kill() // it may have ended already
		<-ended
	})
	return child.Process, nil
}

// await tries until check passes.
func (t *turn) await(check func() error) error {
	for deadline := time.Now().Add(startTimeout); ; time.Sleep(50 * time.Millisecond) {
		if err := check(); err == nil || t.alive.Err() != nil || time.Now().After(deadline) {
			return cmp.Or(context.Cause(t.alive), err)
		}
	}
}

// routerCPU returns the user and system time that the router spends while work runs.
func (t *turn) routerCPU(name string, work func() error) (time.Duration, error) {
	if t.router == nil {
		return 0, work()
	}
	if t.profile {
		t.profiles++ // a case may be measured in several batches
		perf := exec.Command("perf", "record", "--quiet", "-e", "cpu-clock", "-g", "-p", strconv.Itoa(t.router.Pid), "-o", t.logPath(fmt.Sprint(name, " ", t.profiles, ".perf")))
		if err := perf.Start(); err != nil {
			return 0, err
		}
		defer func() { _, _ = perf.Process.Signal(os.Interrupt), perf.Wait() }() // it reports the signal as a failure
		time.Sleep(time.Second)
	}
	clock := int32(^t.router.Pid<<3 | 2) // what clock_getcpuclockid returns
	var before, after unix.Timespec
	err := errors.Join(unix.ClockGettime(clock, &before), work())
	time.Sleep(settleTime)
	err = cmp.Or(context.Cause(t.alive), err, unix.ClockGettime(clock, &after))
	return time.Duration(after.Nano() - before.Nano()), err
}

var peakResident = regexp.MustCompile(`VmHWM:\s*(\d+) kB`)

// routerPeakMiB is the most memory that the router has had resident.
func (t *turn) routerPeakMiB() (float64, error) {
	if t.router == nil {
		return 0, nil
	}
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", t.router.Pid))
	match := peakResident.FindSubmatch(status)
	if match == nil {
		return 0, cmp.Or(err, errors.New("the router has ended"))
	}
	kib, err := strconv.ParseFloat(string(match[1]), 64)
	return kib / 1024, err
}
