//go:build linux

package main

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"strconv"

	"github.com/tinylib/msgp/msgp"

	"github.com/kvrouter/kvrouter/internal/engine/zmq"
)

// vllmRouterWithEvents starts the kv_aware policy. That computes vLLM's sha256_cbor
// hashes itself, so it gets the workers' events with those in place of the simulator's.
func vllmRouterWithEvents(t *turn) error {
	flags := []string{"--policy", "kv_aware", "--kv-event-model", model, "--kv-event-block-size", strconv.Itoa(blockSize)}
	var publishers []*zmq.Publisher
	for _, url := range t.fleet.urls() {
		publisher, err := t.startRehashing(url)
		if err != nil {
			return err
		}
		publishers, flags = append(publishers, publisher), append(flags, "--kv-event-source", url+"="+publisher.Endpoint())
	}
	if err := errors.Join(t.await(t.fleet.subscribed), vllmRouter(flags...)(t)); err != nil {
		return err
	}
	return t.await(func() error {
		for _, publisher := range publishers {
			if publisher.Subscribers() == 0 {
				return fmt.Errorf("it does not follow %s", publisher.Endpoint())
			}
		}
		return nil
	})
}

func (t *turn) startRehashing(url string) (*zmq.Publisher, error) {
	endpoint, err := eventSource(t.alive, url)
	if err != nil {
		return nil, err
	}
	source, err := zmq.Subscribe(t.alive, endpoint)
	if err != nil {
		return nil, err
	}
	t.onClose(func() { source.Close() })
	publisher, err := zmq.ListenPublisher("tcp://127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	t.onClose(func() { publisher.Close() })
	go func() { t.end(rehashAll(source, publisher)) }()
	return publisher, nil
}

func rehashAll(source *zmq.Conn, publisher *zmq.Publisher) error {
	known := digests{}
	for {
		frames, err := source.Receive() // topic, sequence number and batch
		if err != nil {
			return err
		}
		batch, _, err := msgp.ReadIntfBytes(frames[2])
		if err != nil {
			return err
		}
		for _, event := range batch.([]any)[1].([]any) {
			known.rehash(event.(object))
		}
		payload, err := msgp.AppendIntf(nil, batch)
		if err != nil {
			return err
		}
		publisher.Publish(frames[0], frames[1], payload)
	}
}

// digests maps the simulator's hashes to vLLM's. A trace's blocks bound it.
type digests map[any][]byte

// rootDigest is the parent of a first block when PYTHONHASHSEED is not set.
var rootDigest = sha256.Sum256([]byte("\x6evllm-none-hash"))

func (d digests) rehash(event object) {
	hashes, _ := event["block_hashes"].([]any)
	tokens, stored := event["token_ids"].([]any)
	parent := rootDigest[:]
	if hash := event["parent_block_hash"]; hash != nil {
		parent = d[hash]
		event["parent_block_hash"] = parent
	}
	for i, hash := range hashes {
		if stored {
			parent = blockDigest(parent, tokens[i*blockSize:][:blockSize])
			d[hash] = parent
		}
		hashes[i] = d[hash]
	}
}

// blockDigest is the SHA-256 of (parent, tokens, null) in canonical CBOR.
func blockDigest(parent []byte, tokens []any) []byte {
	const shortArray, bytes8, uint8s, uint16s, uint32s, null = 0x80, 0x58, 0x18, 0x19, 0x1a, 0xf6
	data := append(append([]byte{shortArray + 3, bytes8, sha256.Size}, parent...), shortArray+blockSize)
	for _, token := range tokens {
		signed, _ := token.(int64)
		unsigned, _ := token.(uint64)
		switch id := uint64(signed) + unsigned; {
		case id < uint8s:
			data = append(data, byte(id))
		case id < 1<<8:
			data = append(data, uint8s, byte(id))
		case id < 1<<16:
			data = binary.BigEndian.AppendUint16(append(data, uint16s), uint16(id))
		default:
			data = binary.BigEndian.AppendUint32(append(data, uint32s), uint32(id))
		}
	}
	digest := sha256.Sum256(append(data, null))
	return digest[:]
}
