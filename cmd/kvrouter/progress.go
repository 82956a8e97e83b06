package main

import (
	"fmt"
	"os"
	"sync"
	"time"
)

// statusLine shows progress on standard error: in place on a terminal, and now and then in a log.
type statusLine struct {
	terminal bool
	mu       sync.Mutex
	shown    time.Time
}

func newStatusLine() *statusLine {
	info, err := os.Stderr.Stat()
	return &statusLine{terminal: err == nil && info.Mode()&os.ModeCharDevice != 0}
}

func (s *statusLine) show(status string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	pause, format := 2*time.Second, "%s\n"
	if s.terminal {
		pause, format = 100*time.Millisecond, "\r\x1b[K%s"
	}
	if time.Since(s.shown) >= pause {
		s.shown = time.Now()
		fmt.Fprintf(os.Stderr, format, status)
	}
}

func (s *statusLine) clear() {
	if s.terminal {
		fmt.Fprint(os.Stderr, "\r\x1b[K")
	}
}
