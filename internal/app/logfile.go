package app

import (
	"bytes"
	"os"
	"sync/atomic"
)

// logFile appends lines to a path that may be rotated. One goroutine writes, and another may reopen it.
type logFile struct {
	flag, path string
	next       atomic.Pointer[os.File] // opened, and not yet written to

	current atomic.Pointer[os.File]
	torn    bool // the last write ended inside a line
}

func (r *Router) appendTo(flag, path string) (*logFile, error) {
	f := &logFile{flag: flag, path: path}
	if err := f.reopen(); err != nil {
		return nil, err
	}
	f.current.Store(f.next.Swap(nil))
	r.logFiles = append(r.logFiles, f)
	r.onClose(func() {
		_, _ = f.current.Load().Close(), f.next.Load().Close() // its writer has reported any failed write
	})
	return f, nil
}

// reopen has the next line go to whatever file is at the path now. If that fails, lines go on to the old one.
func (f *logFile) reopen() error {
	file, err := os.OpenFile(f.path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err == nil {
		_ = f.next.Swap(file).Close() // one that nothing was written to, or nil
	}
	return flagError(f.flag, err)
}

// Write changes files only between lines.
func (f *logFile) Write(data []byte) (written int, err error) {
	if end := bytes.IndexByte(data, '\n'); f.next.Load() != nil && (end >= 0 || !f.torn) {
		if f.torn {
			_, _ = f.current.Load().Write(data[:end+1]) // a full disk may be why the file is rotated
			written = end + 1
		}
		_ = f.current.Swap(f.next.Swap(nil)).Close()
		f.torn = false
	}
	n, err := f.current.Load().Write(data[written:])
	if n > 0 {
		f.torn = data[written+n-1] != '\n'
	}
	return written + n, err
}
