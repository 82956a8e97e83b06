package access

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	recheckInterval = time.Second
	// A file that changed more lately may be half written, and half a list of tenants is a valid one.
	settleTime   = 250 * time.Millisecond
	maxFileBytes = 16 << 20
)

// watched is a value parsed from files, which follows them.
//
// It compares contents, not modification times, so that an edit in place, a rename, and the symbolic link swap with
// which Kubernetes updates a Secret all look the same.
type watched[T any] struct {
	what  string // names the files in errors and logs
	paths []string
	parse func(contents [][]byte) (*T, error)
	log   *zap.Logger

	value     atomic.Pointer[T]
	loadedAt  time.Time
	nextCheck atomic.Int64 // nanoseconds after loadedAt

	checking    sync.Mutex // guards the rest
	contents    [][]byte   // as last read, good or not; nil after a failed read
	readFailure string     // the last one logged
}

func watch[T any](kind string, log *zap.Logger, parse func([][]byte) (*T, error), paths ...string) (*watched[T], error) {
	if log == nil {
		log = zap.NewNop()
	}
	w := &watched[T]{what: kind + " " + strings.Join(paths, " and "), paths: paths, parse: parse, log: log, loadedAt: time.Now()}
	contents, err := readFiles(paths)
	if err == nil {
		err = w.adopt(contents)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", w.what, err)
	}
	w.nextCheck.Store(int64(recheckInterval))
	return w, nil
}

// current returns the last good value. Only the one caller that rereads the files waits for the disk.
func (w *watched[T]) current() *T {
	if w.due() && w.checking.TryLock() {
		if w.due() {
			wait := w.recheck()
			w.nextCheck.Store(int64(time.Since(w.loadedAt) + wait))
		}
		w.checking.Unlock()
	}
	return w.value.Load()
}

func (w *watched[T]) due() bool { return int64(time.Since(w.loadedAt)) >= w.nextCheck.Load() }

// recheck returns how long to wait before the next one.
func (w *watched[T]) recheck() time.Duration {
	contents, err := readFiles(w.paths)
	if slices.ContainsFunc(w.paths, justChanged) {
		return settleTime
	}
	w.reload(contents, err)
	return recheckInterval
}

func justChanged(path string) bool {
	info, err := os.Stat(path)
	return err == nil && time.Since(info.ModTime()).Abs() < settleTime
}

func (w *watched[T]) reload(contents [][]byte, err error) {
	if err != nil {
		if err.Error() != w.readFailure {
			w.warn(err)
		}
		w.contents, w.readFailure = nil, err.Error()
		return
	}
	w.readFailure = ""
	if slices.EqualFunc(contents, w.contents, bytes.Equal) {
		return
	}
	if err := w.adopt(contents); err != nil {
		w.warn(err)
		return
	}
	w.log.Info("reloaded", zap.String("file", w.what))
}

func (w *watched[T]) adopt(contents [][]byte) error {
	w.contents = contents
	value, err := w.parse(contents)
	if err == nil {
		w.value.Store(value)
	}
	return err
}

func (w *watched[T]) warn(err error) {
	w.log.Warn("cannot reload; the last good contents stay in force", zap.String("file", w.what), zap.Error(err))
}

func readFiles(paths []string) ([][]byte, error) {
	contents := make([][]byte, len(paths))
	for i, path := range paths {
		var err error
		if contents[i], err = ReadText(path); err != nil {
			return nil, err
		}
	}
	return contents, nil
}

// ReadText returns a file's text as UTF-8.
func ReadText(path string) ([]byte, error) {
	// A pipe could be read only once, and opening it again would hang a request.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1))
	if err != nil {
		return nil, err
	}
	if len(data) > maxFileBytes {
		return nil, fmt.Errorf("%s is larger than %d MiB", path, maxFileBytes>>20)
	}
	data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	return data, err
}
