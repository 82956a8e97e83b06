//go:build linux

package main

import (
	"context"
	"errors"
	"net/http"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/engine/vllm"
	"github.com/kvrouter/kvrouter/internal/engine/zmq"
	"github.com/kvrouter/kvrouter/internal/sim/core"
	"github.com/kvrouter/kvrouter/internal/sim/wire"
)

// peerEvents passes each worker's events on as the peers need them, and returns the endpoints.
// vllm-router drops any message with a topic. Dynamo needs a block to have one hash on every
// worker, as it does in vLLM, while each simulated worker has a seed of its own.
func (t *turn) peerEvents() (endpoints []string, followed func() error, err error) {
	var publishers []*zmq.Publisher
	for _, url := range t.fleet.urls() {
		source, err := subscribe(t.alive, url)
		if err != nil {
			return nil, nil, err
		}
		t.onClose(func() { source.Close() })
		publisher, err := zmq.ListenPublisher("tcp://127.0.0.1:0")
		if err != nil {
			return nil, nil, err
		}
		t.onClose(func() { publisher.Close() })
		go func() { t.end(republish(source, publisher, t.fleet.blockSize)) }()
		publishers, endpoints = append(publishers, publisher), append(endpoints, publisher.Endpoint())
	}
	return endpoints, func() error {
		for _, publisher := range publishers {
			if publisher.Subscribers() == 0 {
				return errors.New("it does not follow every worker's events")
			}
		}
		return nil
	}, t.await(t.fleet.subscribed)
}

func subscribe(ctx context.Context, workerURL string) (*zmq.Conn, error) {
	var ranks map[string]struct{ Endpoint string }
	if err := callJSON(ctx, http.MethodGet, workerURL+"/kv_event_sources", nil, &ranks); err != nil {
		return nil, err
	}
	return zmq.Subscribe(ctx, ranks["0"].Endpoint)
}

func republish(source *zmq.Conn, publisher *zmq.Publisher, blockSize int) error {
	decoder, encoder, keys := vllm.Dialect{}.NewDecoder(), wire.VLLM{BlockSize: blockSize}, sharedHashes{}
	for batch := new(engine.Batch); ; {
		frames, err := source.Receive() // topic, sequence number and batch
		if err != nil {
			return err
		}
		if err := decoder.Decode(frames[2], batch); err != nil {
			return err
		}
		events := make([]core.Event, len(batch.Events))
		for i := range events {
			events[i] = keys.rehash(&batch.Events[i])
		}
		publisher.Publish(nil, frames[1], encoder.Encode(batch.Time, events))
	}
}

// sharedHashes maps a worker's hashes to ones that depend on tokens alone. The run's prompts bound it.
type sharedHashes map[uint64]block.Key

func (s sharedHashes) rehash(in *engine.Event) core.Event {
	out := core.Event{Kind: core.Removed, Hashes: in.Hashes}
	if in.Kind == engine.Stored {
		var parent block.Key
		if in.HasParent {
			parent, out.Start = s[in.Parent], 1
		}
		out.Kind, out.Parent, out.Tokens = core.Stored, uint64(parent), in.Tokens
		for i, key := range parent.AppendChildren(nil, in.Tokens, in.BlockSize) {
			s[in.Hashes[i]] = key
		}
	}
	for i, hash := range out.Hashes {
		out.Hashes[i] = uint64(s[hash])
	}
	return out
}
