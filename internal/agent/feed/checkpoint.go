package feed

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/zeebo/xxh3"

	"github.com/kvrouter/kvrouter/internal/agent/mirror"
)

const checkpointVersion = 2

var checkpointMagic = [8]byte{'k', 'v', 'm', 'i', 'r', 'r', 'o', 'r'}

// A checkpoint is this header, the mirror, and an XXH3 of both, all little-endian.
type checkpointHeader struct {
	Magic   [8]byte
	Version uint32
	Model   uint64 // a digest of the name that seeds the keys

	Next, LastDigest uint64
	LastTime         float64
	History          Doubt

	ShowsSalt, ShowsAdapter bool
}

// Checkpoint returns the feed's state for Restore, or nil if it has none that
// could be used. It holds hashes only, never tokens or salts.
func (f *Feed) Checkpoint() []byte {
	digest, anchored := f.digestAt(f.next - 1)
	// During a repair, the last checkpoint is worth more: it is whole.
	if !anchored || !f.config.Replays || f.restored != nil || f.repair != nil {
		return nil
	}
	f.flush()
	// The older format is written where it is enough, so that a rollback keeps the mirror.
	version := uint32(checkpointVersion)
	blocks, older := mirror.ToFormat1(f.mirror.Append(nil))
	if older {
		version = 1
	}
	data, _ := binary.Append(nil, binary.LittleEndian, checkpointHeader{ // its size is fixed, so this cannot fail
		Magic: checkpointMagic, Version: version, Model: xxh3.HashString(f.config.Mirror.Model),
		Next: f.next, LastDigest: digest, LastTime: f.lastTime, History: f.history,
		ShowsSalt: f.state.ShowsSalt, ShowsAdapter: f.state.ShowsAdapter,
	})
	data = append(data, blocks...)
	return binary.LittleEndian.AppendUint64(data, xxh3.Hash(data))
}

// Restore loads a checkpoint into a new feed, before Connected. Its blocks count
// only once the engine has replayed the checkpoint's last batch unchanged, which
// proves that the process is the same and that nothing in between is lost.
func (f *Feed) Restore(data []byte) error {
	var header checkpointHeader
	size, err := binary.Decode(data, binary.LittleEndian, &header)
	end := len(data) - 8
	switch {
	case !bytes.HasPrefix(data, checkpointMagic[:]):
		return errors.New("it is not a checkpoint")
	case err == nil && (header.Version < 1 || header.Version > checkpointVersion):
		return fmt.Errorf("it has format version %d, and this release reads versions 1 to %d", header.Version, checkpointVersion)
	case err != nil || end < size || binary.LittleEndian.Uint64(data[end:]) != xxh3.Hash(data[:end]) ||
		header.Next == 0 || header.History != None && (header.History < Warm || header.History > Distrusted):
		return errors.New("it is damaged or cut short")
	case header.Model != xxh3.HashString(f.config.Mirror.Model):
		return errors.New("it is of another model")
	case !f.config.Replays:
		return errors.New("the engine has no replay socket to bring it up to date")
	}
	blocks := data[size:end]
	if header.Version == 1 {
		blocks = mirror.FromFormat1(blocks)
	}
	restored, err := mirror.Restore(f.config.Mirror, blocks)
	if err != nil {
		return fmt.Errorf("it is damaged: %w", err)
	}
	f.restored = &account{mirror: restored, history: header.History}
	f.advanceTo(header.Next, header.LastDigest)
	f.lastTime, f.state.ShowsSalt, f.state.ShowsAdapter = header.LastTime, header.ShowsSalt, header.ShowsAdapter
	return nil
}
