package sim

import (
	"bytes"
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

// The releases whose behaviour is imitated, and what each calls itself in /v1/models.
var (
	versions = map[string]string{VLLM: "0.35.0", SGLang: "0.5.23", TRTLLM: "1.3.0"}
	owners   = map[string]string{VLLM: "vllm", SGLang: "sglang", TRTLLM: "tensorrt_llm", Generic: "simulator"}
)

func (c *call) health() error {
	faults := c.Faults()
	if faults.HealthDelay > 0 {
		select {
		case <-time.After(faults.HealthDelay):
		case <-c.r.Context().Done():
			return c.r.Context().Err()
		}
	}
	if every := int64(faults.FailHealthEvery); every > 0 && c.probes.Add(1)%every == 0 {
		c.w.WriteHeader(http.StatusServiceUnavailable)
	}
	return nil
}

func (c *call) version() error { return c.reply(object{"version": versions[c.config.Engine]}) }

func (c *call) models() error {
	card := func(id string) object {
		return object{"id": id, "object": "model", "created": c.started.Unix(), "owned_by": owners[c.config.Engine]}
	}
	base := card(c.config.Model)
	cards := []object{base}
	if c.config.Engine == VLLM || c.config.Engine == SGLang {
		base["root"], base["parent"], base["max_model_len"] = c.config.modelRoot(), nil, c.config.ContextLength
		for _, adapter := range c.adapters.list() {
			next := card(adapter.name)
			next["root"], next["parent"], next["max_model_len"] = adapter.path, c.config.Model, nil
			cards = append(cards, next)
		}
	}
	return c.reply(object{"object": "list", "data": cards})
}

func (c *call) reportedBlockSize() int {
	return cmp.Or(c.Faults().ReportedBlockSize, c.config.BlockSize)
}

// advertised writes an endpoint that is bound to every interface as the engines do.
func advertised(endpoint string) string {
	return strings.NewReplacer("//[::]:", "//*:", "//0.0.0.0:", "//*:").Replace(endpoint)
}

func (c *call) eventSources() error {
	sources := object{}
	for rank := range c.ranks {
		if events, replay := c.socketAddresses(rank, c.Faults()); events != "" {
			sources[strconv.Itoa(rank)] = object{
				"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": advertised(events), "replay_endpoint": orNull(advertised(replay)),
				"buffer_steps": c.config.ReplayBuffer, "hwm": 100_000, "max_queue_size": 100_000, "topic": topic,
			}
		}
	}
	return c.reply(sources)
}

func (c *call) sglangInfo() error {
	info := object{
		"model_path": c.config.modelRoot(), "tokenizer_path": c.config.modelRoot(), "served_model_name": c.config.Model,
		"version": versions[SGLang], "page_size": c.reportedBlockSize(), "dp_size": len(c.ranks),
		"context_length": c.config.ContextLength, "max_total_num_tokens": c.config.CacheTokens,
		"enable_lora": true, "max_loras_per_batch": c.config.AdapterSlots, "enable_cache_report": !c.Faults().NoCachedTokens,
		"enable_metrics": true, "enable_hierarchical_cache": c.config.HostTokens > 0,
		"speculative_algorithm": nil, "kv_events_config": nil, "kv_events": nil,
	}
	if c.config.Eagle {
		info["speculative_algorithm"] = "EAGLE"
	}
	if events, replay := c.socketAddresses(0, c.Faults()); events != "" {
		info["kv_events_config"] = string(marshal(object{
			"publisher": "zmq", "endpoint": advertised(events), "replay_endpoint": orNull(advertised(replay)), "topic": topic,
		}))
		info["kv_events"] = object{
			"publisher": "zmq", "endpoint_host": "*", "endpoint_port_base": c.config.EventsPort,
			"topic": topic, "block_size": c.reportedBlockSize(), "dp_size": len(c.ranks),
		}
	}
	return c.reply(info)
}

func (c *call) sglangModelInfo() error {
	return c.reply(object{"model_path": c.config.modelRoot(), "tokenizer_path": c.config.modelRoot(), "is_generation": true})
}

func (c *call) sglangLoads() error {
	var loads []object
	for _, r := range c.ranks {
		stats := r.stats()
		loads = append(loads, object{"dp_rank": r.index, "num_running_reqs": stats.Running, "num_waiting_reqs": stats.Waiting})
	}
	return c.reply(object{"process_start_time": unixSeconds(c.started), "loads": loads})
}

func (c *call) trtInfo() error {
	return c.reply(object{"disaggregated_params": object{}, "tokens_per_block": c.reportedBlockSize(), "kv_cache_hash_algo": c.config.Hash})
}

func (c *call) pollEvents() error {
	var events [][]byte
	for _, r := range c.ranks {
		events = append(events, r.feed.drain()...)
	}
	return c.send(http.StatusOK, "application/json", slices.Concat([]byte("["), bytes.Join(events, []byte(",")), []byte("]")))
}

func (c *call) resetRanks(announce bool) bool {
	all := true
	for _, r := range c.ranks {
		all = r.reset(announce) && all
	}
	return all
}

// resetPrefixCache is announced only with the next step, as in vLLM.
func (c *call) resetPrefixCache() error { return c.reply(object{"success": c.resetRanks(false)}) }

func (c *call) flushCache() error {
	if !c.resetRanks(true) {
		return invalid("", "Cache not flushed because there are pending requests.")
	}
	return c.send(http.StatusOK, "text/plain", []byte("Cache flushed.\n"))
}
