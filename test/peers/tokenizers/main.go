//go:build unix

// Command tokenizers times our tokenizer for compare.py. Given a tokenizer.json and a JSON file with
// batches of texts, it prints the CPU time and a checksum of the ids of each batch.
package main

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kvrouter/kvrouter/internal/tokenizer"
)

type result struct {
	Seconds  float64 `json:"seconds"`
	Checksum uint32  `json:"checksum"`
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) != 2 {
		return errors.New("usage: tokenizers TOKENIZER_JSON BATCHES_JSON")
	}
	spec, specErr := os.ReadFile(args[0])
	input, inputErr := os.ReadFile(args[1])
	if err := errors.Join(specErr, inputErr); err != nil {
		return err
	}
	var batches [][]string
	t, err := tokenizer.Parse(spec)
	if err := errors.Join(err, json.Unmarshal(input, &batches)); err != nil {
		return err
	}
	runtime.GC() // of what loading left
	results := make([]result, len(batches))
	for i, batch := range batches {
		if results[i], err = measure(t, batch); err != nil {
			return err
		}
	}
	return json.NewEncoder(os.Stdout).Encode(results)
}

func measure(t *tokenizer.Tokenizer, batch []string) (result, error) {
	var ids []uint32
	var start, end unix.Timespec
	startErr := unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &start)
	for _, text := range batch {
		ids = t.Encode(ids[:0], text, false)
	}
	if err := errors.Join(startErr, unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &end)); err != nil {
		return result{}, err
	}
	checksum := crc32.NewIEEE()
	for _, text := range batch {
		if err := binary.Write(checksum, binary.NativeEndian, t.Encode(ids[:0], text, false)); err != nil {
			return result{}, err
		}
	}
	return result{Seconds: time.Duration(end.Nano() - start.Nano()).Seconds(), Checksum: checksum.Sum32()}, nil
}
