package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// WorkerList is the copy of the list of workers that were added through the API. It implements discovery.Copy.
type WorkerList struct{ path string }

// NewWorkerList returns a cluster's copy in dir.
func NewWorkerList(dir, cluster string) WorkerList {
	return WorkerList{filepath.Join(dir, "workers-"+cluster+".json")}
}

// Load returns the list as it was saved. One from before the file had a checksum is the whole file.
func (l WorkerList) Load() ([]byte, error) {
	data, err := os.ReadFile(l.path)
	if err != nil {
		return nil, err
	}
	var list json.RawMessage
	switch err := Unseal(data, &list); {
	case errors.Is(err, errNoChecksum):
		return data, nil
	case err != nil:
		return nil, fmt.Errorf("%s: %w", filepath.Base(l.path), err)
	}
	return list, nil
}

// Save replaces the list, which is JSON, unless a newer release wrote the file.
func (l WorkerList) Save(list []byte) error {
	if _, err := l.Load(); errors.Is(err, errNewerFormat) {
		return err
	}
	return writeSealed(l.path, json.RawMessage(list))
}
