// Package state keeps under --state-dir what a router must still know after a restart: the orders to drain,
// which worker holds each stored response, and copies of the adapter registry and of the added workers.
//
// A failed write never fails a request. Everything exported is safe for concurrent use.
package state

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

// format is the version of every file of this package.
const format = 1

var (
	errNewerFormat = errors.New("a newer kvrouter wrote it")
	errNoChecksum  = errors.New("it has no checksum")
)

// envelope is a JSON document that shows whether it has been damaged.
type envelope struct {
	Format  int             `json:"format"`
	SHA256  string          `json:"sha256"` // of Format and Content, without blank space
	Content json.RawMessage `json:"content"`
}

func (e *envelope) checksum() string {
	text := bytes.NewBufferString(fmt.Sprintln(e.Format))
	_ = json.Compact(text, e.Content) // what is no JSON gets a checksum that no writer made
	return fmt.Sprintf("%x", sha256.Sum256(text.Bytes()))
}

// Seal returns content as JSON, with a format version and a checksum.
func Seal(content any) ([]byte, error) {
	encoded, err := json.Marshal(content)
	if err != nil {
		return nil, err
	}
	sealed := envelope{Format: format, Content: encoded}
	sealed.SHA256 = sealed.checksum()
	data, err := json.MarshalIndent(sealed, "", "  ")
	return append(data, '\n'), err
}

// Unseal reads what Seal returned.
func Unseal(data []byte, content any) error {
	var sealed envelope
	switch err := json.Unmarshal(data, &sealed); {
	case err != nil:
		return fmt.Errorf("it is damaged or cut short: %w", err)
	case sealed.SHA256 == "":
		return errNoChecksum
	case sealed.SHA256 != sealed.checksum():
		return errors.New("its checksum is wrong, so it was damaged or edited")
	case sealed.Format > format:
		return fmt.Errorf("format %d: %w", sealed.Format, errNewerFormat)
	}
	return json.Unmarshal(sealed.Content, content)
}

func readSealed(path string, content any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return Unseal(data, content)
}

func writeSealed(path string, content any) error {
	data, err := Seal(content)
	if err != nil {
		return err
	}
	return writeWhole(path, data)
}

// writeWhole leaves the old file or the new one, whenever the machine stops.
func writeWhole(path string, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return renameio.WriteFile(path, data, 0o600, renameio.WithTempDir(filepath.Dir(path)))
}
