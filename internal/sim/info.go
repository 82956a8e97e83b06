package sim

import (
	"bytes"
	"cmp"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"
)

// The releases whose behaviour is imitated, and what each calls itself in /v1/models.
var (
	versions = map[string]string{VLLM: "0.35.0", SGLang: "0.5.23", TRTLLM: "1.3.0"}
	owners   = map[string]string{VLLM: "vllm", SGLang: "sglang", TRTLLM: "tensorrt_llm", Generic: "simulator"}
)

func health(p *process, w *reply, r *request) error {
	faults := p.Faults()
	if faults.HealthDelay > 0 {
		select {
		case <-time.After(faults.HealthDelay):
		case <-r.Context().Done():
			return r.Context().Err()
		}
	}
	if every := int64(faults.FailHealthEvery); every > 0 && p.probes.Add(1)%every == 0 {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	return nil
}

func (p *process) version() object { return object{"version": versions[p.config.Engine]} }

func (p *process) models() object {
	card := func(id string) object {
		return object{"id": id, "object": "model", "created": p.started.Unix(), "owned_by": owners[p.config.Engine]}
	}
	base := card(p.config.Model)
	cards := []object{base}
	if p.config.Engine == VLLM || p.config.Engine == SGLang {
		base["root"], base["parent"], base["max_model_len"] = p.config.modelRoot(), nil, p.config.ContextLength
		for _, adapter := range p.adapters.list() {
			next := card(adapter.name)
			next["root"], next["parent"], next["max_model_len"] = adapter.path, p.config.Model, nil
			cards = append(cards, next)
		}
	}
	return object{"object": "list", "data": cards}
}

func (p *process) reportedBlockSize() int {
	return cmp.Or(p.Faults().ReportedBlockSize, p.config.BlockSize)
}

// advertised writes an endpoint that is bound to every interface as the engines do.
func advertised(endpoint string) string {
	return strings.NewReplacer("//[::]:", "//*:", "//0.0.0.0:", "//*:").Replace(endpoint)
}

func (p *process) eventSources() object {
	sources := object{}
	for rank := range p.ranks {
		if events, replay := p.socketAddresses(rank, p.Faults()); events != "" {
			sources[strconv.Itoa(rank)] = object{
				"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": advertised(events), "replay_endpoint": orNull(advertised(replay)),
				"buffer_steps": p.config.ReplayBuffer, "hwm": 100_000, "max_queue_size": 100_000, "topic": topic,
			}
		}
	}
	return sources
}

func (p *process) sglangInfo() object {
	info := object{
		"model_path": p.config.modelRoot(), "tokenizer_path": p.config.modelRoot(), "served_model_name": p.config.Model,
		"version": versions[SGLang], "page_size": p.reportedBlockSize(), "dp_size": len(p.ranks),
		"context_length": p.config.ContextLength, "max_total_num_tokens": p.config.CacheTokens,
		"enable_lora": true, "max_loras_per_batch": p.config.AdapterSlots, "enable_cache_report": !p.Faults().NoCachedTokens,
		"enable_metrics": true, "enable_hierarchical_cache": p.config.HostTokens > 0,
		"speculative_algorithm": nil, "kv_events_config": nil, "kv_events": nil,
	}
	_, port, _ := net.SplitHostPort(p.config.Listen)
	info["disaggregation_mode"], info["disaggregation_bootstrap_port"] = cmp.Or(string(p.config.Role), "null"), jsontext.Value(port)
	if p.config.Eagle {
		info["speculative_algorithm"] = "EAGLE"
	}
	if events, replay := p.socketAddresses(0, p.Faults()); events != "" {
		info["kv_events_config"] = string(marshal(object{
			"publisher": "zmq", "endpoint": advertised(events), "replay_endpoint": orNull(advertised(replay)), "topic": topic,
		}))
		info["kv_events"] = object{
			"publisher": "zmq", "endpoint_host": "*", "endpoint_port_base": p.config.EventsPort,
			"topic": topic, "block_size": p.reportedBlockSize(), "dp_size": len(p.ranks),
		}
	}
	return info
}

func (p *process) sglangModelInfo() object {
	return object{"model_path": p.config.modelRoot(), "tokenizer_path": p.config.modelRoot(), "is_generation": true}
}

func (p *process) sglangLoads() object {
	var loads []object
	for _, r := range p.ranks {
		stats := r.stats()
		loads = append(loads, object{"dp_rank": r.index, "num_running_reqs": stats.Running, "num_waiting_reqs": stats.Waiting})
	}
	return object{"process_start_time": unixSeconds(p.started), "loads": loads}
}

func (p *process) trtInfo() object {
	return object{"disaggregated_params": object{}, "tokens_per_block": p.reportedBlockSize(), "kv_cache_hash_algo": p.config.Hash}
}

func pollEvents(p *process, w *reply, _ *request) error {
	var events [][]byte
	for _, rank := range p.ranks {
		events = append(events, rank.feed.drain()...)
	}
	return w.send(http.StatusOK, "application/json", slices.Concat([]byte("["), bytes.Join(events, []byte(",")), []byte("]")))
}

func (p *process) resetRanks(announce bool) bool {
	all := true
	for _, r := range p.ranks {
		all = r.reset(announce) && all
	}
	return all
}

// resetPrefixCache is announced only with the next step, as in vLLM.
func (p *process) resetPrefixCache() object { return object{"success": p.resetRanks(false)} }

func flushCache(p *process, w *reply, _ *request) error {
	if !p.resetRanks(true) {
		return invalid("", "Cache not flushed because there are pending requests.")
	}
	return w.send(http.StatusOK, "text/plain", []byte("Cache flushed.\n"))
}
