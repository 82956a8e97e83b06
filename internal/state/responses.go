package state

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/router"
)

const (
	// A response has a line when it starts and one when it ends, so a full file holds as many as the router is sure to know.
	linesInFile  = 2 * router.StoredResponsesKept
	linesWaiting = 1 << 14
)

// Responses is a journal of which worker holds each stored response. It has hashes and counts, and no id or text.
// When its file is full, that replaces the one before.
type Responses struct {
	newer, older string
	log          *zap.Logger
	waiting      chan responseLine

	// Run owns these.
	file    *os.File
	lines   int
	failing bool
}

type responseLine struct {
	Format   int    `json:"format"`
	Key      uint64 `json:"key,string"`
	Worker   string `json:"worker"`
	Tokens   int    `json:"tokens,omitempty"`
	Preamble uint64 `json:"preamble,string,omitempty"`
}

// RestoreResponses gives responses what earlier runs wrote in dir, and becomes its journal.
func RestoreResponses(dir string, responses *router.Responses, log *zap.Logger) *Responses {
	r := &Responses{
		newer: filepath.Join(dir, "responses.jsonl"), older: filepath.Join(dir, "responses.old.jsonl"),
		log: log, waiting: make(chan responseLine, linesWaiting),
	}
	r.read(r.older, responses.Receive)
	r.lines = r.read(r.newer, responses.Receive)
	responses.Journal = r.add
	return r
}

func (r *Responses) read(path string, restore func(uint64, router.StoredResponse)) (lines int) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return 0
	}
	unreadable := 0
	if err == nil {
		defer file.Close()
		scanner := bufio.NewScanner(file)
		for ; scanner.Scan(); lines++ {
			var line responseLine
			if json.Unmarshal(scanner.Bytes(), &line) == nil && line.Format == format {
				restore(line.Key, router.StoredResponse{Worker: line.Worker, Tokens: line.Tokens, Preamble: line.Preamble})
			} else if len(scanner.Bytes()) > 0 {
				unreadable++
			}
		}
		err = scanner.Err()
	}
	if err != nil || unreadable > 0 {
		r.log.Warn("the workers of some stored responses are forgotten", zap.String("file", path), zap.Int("unreadable_lines", unreadable), zap.Error(err))
	}
	return lines
}

// add never blocks. It drops the response while the disk is far behind.
func (r *Responses) add(key uint64, response router.StoredResponse) {
	select {
	case r.waiting <- responseLine{Format: format, Key: key, Worker: response.Worker, Tokens: response.Tokens, Preamble: response.Preamble}:
	default:
	}
}

// Run writes until ctx ends, and then what is still waiting.
func (r *Responses) Run(ctx context.Context) {
	defer r.closeFile()
	for ctx.Err() == nil || len(r.waiting) > 0 {
		select {
		case <-ctx.Done():
		case line := <-r.waiting:
			err := r.write(line)
			if err != nil && !r.failing {
				r.log.Warn("cannot note which worker holds a stored response, so a restart may forget it", zap.Error(err))
			}
			r.failing = err != nil
			if r.failing {
				r.closeFile()
			}
		}
	}
}

func (r *Responses) write(line responseLine) error {
	text, err := json.Marshal(line)
	if err != nil {
		return err
	}
	if r.lines >= linesInFile {
		r.closeFile()
		if err := os.Rename(r.newer, r.older); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		r.lines = 0
	}
	if r.file == nil {
		if r.file, err = os.OpenFile(r.newer, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600); err != nil {
			return err
		}
		text = append([]byte("\n"), text...) // the last write may have been cut short
	}
	if _, err := r.file.Write(append(text, '\n')); err != nil {
		return err
	}
	r.lines++
	return nil
}

func (r *Responses) closeFile() {
	if r.file != nil {
		_ = r.file.Close() // a write that failed has been reported
		r.file = nil
	}
}
