package fleet

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/minio/highwayhash"

	"github.com/kvrouter/kvrouter/internal/lora"
)

// When NATS opens a damaged block file it drops all that follows the damage, often without a word. So we read the files first.
// A message in one is, in little-endian order:
//
//	length (4) sequence (8) time (8) subject length (2) subject [header length (4) header] value checksum (8)
const (
	messagePrefix   = 22
	messageChecksum = 8
	hasHeaderBit    = 1 << 31 // of the length
	deletionBits    = 3 << 62 // of the sequence
)

// streamFiles is what the files of the registry's stream hold.
type streamFiles struct {
	records      []lora.Record // superseded ones too
	lastSequence uint64
	damage       []string
}

var recordStart = regexp.MustCompile(`\{"format":\d+,"name":"([\w.:@+=/-]+)"`)

func readStreamFiles(dir string) (files streamFiles) {
	entries, _ := os.ReadDir(filepath.Join(dir, "msgs")) // there are none before the first start
	for _, entry := range entries {
		number, isBlock := strings.CutSuffix(entry.Name(), ".blk")
		if !isBlock {
			continue
		}
		block, err := os.ReadFile(filepath.Join(dir, "msgs", entry.Name()))
		if err != nil {
			files.damage = append(files.damage, err.Error())
		}
		key := sha256.Sum256([]byte(filepath.Base(dir) + "-" + number))
		if skipped := files.readBlock(block, key[:]); len(skipped) > 0 {
			files.damage = append(files.damage, describeSkipped(skipped, entry.Name()))
		}
	}
	return files
}

func describeSkipped(skipped []byte, file string) string {
	damage := fmt.Sprintf("%d bytes of %s are damaged or cut short", len(skipped), file)
	var names []string
	for _, match := range recordStart.FindAllSubmatch(skipped, 20) {
		names = append(names, string(match[1]))
	}
	if len(names) > 0 {
		damage += fmt.Sprintf(", with a record of %q", names)
	}
	return damage
}

// readBlock takes every whole message, and returns the bytes between them.
func (f *streamFiles) readBlock(block, key []byte) (skipped []byte) {
	for len(block) > 0 {
		message, ok := cutMessage(block, key)
		if !ok {
			skipped, block = append(skipped, block[0]), block[1:]
			continue
		}
		block = block[message.length:]
		f.lastSequence = max(f.lastSequence, message.sequence&^deletionBits)
		registryKey := message.subject[bytes.LastIndexByte(message.subject, '.')+1:]
		if record, err := decodeRecord(string(registryKey), message.value); err == nil {
			f.records = append(f.records, record)
		}
	}
	return skipped
}

type storedMessage struct {
	length         int
	sequence       uint64
	subject, value []byte
}

// cutMessage reads the message that data starts with, if its checksum is right.
func cutMessage(data, key []byte) (m storedMessage, ok bool) {
	if len(data) < messagePrefix {
		return m, false
	}
	order := binary.LittleEndian
	m.length, m.sequence = int(order.Uint32(data)&^hasHeaderBit), order.Uint64(data[4:])
	subjectEnd, valueEnd := messagePrefix+int(order.Uint16(data[20:])), m.length-messageChecksum
	if m.length > len(data) || subjectEnd > valueEnd {
		return m, false
	}
	m.subject, m.value = data[messagePrefix:subjectEnd], data[subjectEnd:valueEnd]
	var header []byte
	if order.Uint32(data)&hasHeaderBit != 0 {
		if len(m.value) < 4 || int(order.Uint32(m.value)) > len(m.value)-4 {
			return m, false
		}
		headerEnd := 4 + int(order.Uint32(m.value))
		header, m.value = m.value[4:headerEnd], m.value[headerEnd:]
	}
	return m, highwayhash.Sum64(slices.Concat(data[4:20], m.subject, header, m.value), key) == order.Uint64(data[valueEnd:])
}
