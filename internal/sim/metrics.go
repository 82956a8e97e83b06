package sim

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"
)

// exposition is Prometheus text, with each family's series kept together.
type exposition struct {
	families []string
	series   map[string][]byte
}

var labelEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

// add takes labels as pairs of name and value.
func (e *exposition) add(name string, value float64, labels ...any) {
	text, known := e.series[name]
	if !known {
		kind := "gauge"
		if strings.HasSuffix(name, "_total") {
			kind = "counter"
		}
		e.families, text = append(e.families, name), fmt.Appendf(nil, "# TYPE %s %s\n", name, kind)
	}
	var pairs []string
	for pair := range slices.Chunk(labels, 2) {
		pairs = append(pairs, fmt.Sprintf(`%s="%s"`, pair[0], labelEscaper.Replace(fmt.Sprint(pair[1]))))
	}
	if text = append(text, name...); len(pairs) > 0 {
		text = fmt.Appendf(text, "{%s}", strings.Join(pairs, ","))
	}
	e.series[name] = fmt.Appendf(text, " %v\n", value)
}

func (p *process) newExposition() *exposition {
	e := &exposition{series: map[string][]byte{}}
	e.add("process_start_time_seconds", unixSeconds(p.started))
	return e
}

// addLoad adds a rank's queue, batch and use of the cache, under an engine's names.
func (e *exposition) addLoad(r *rank, waiting, running, usage string, labels ...any) {
	stats := r.stats()
	e.add(waiting, float64(stats.Waiting), labels...)
	e.add(running, float64(stats.Running), labels...)
	e.add(usage, float64(stats.UsedBlocks)/float64(stats.TotalBlocks), labels...)
}

func asMetrics(collect func(*process) *exposition) handler {
	return func(p *process, w *reply, _ *request) error {
		e := collect(p)
		var text []byte
		for _, name := range e.families {
			text = append(text, e.series[name]...)
		}
		return w.send(http.StatusOK, "text/plain; version=0.0.4; charset=utf-8", text)
	}
}

func (p *process) vllmMetrics() *exposition {
	e := p.newExposition()
	var running, waiting []string
	for _, r := range p.ranks {
		stats, labels := r.stats(), []any{"engine", r.index, "model_name", p.config.Model}
		e.addLoad(r, "vllm:num_requests_waiting", "vllm:num_requests_running", "vllm:kv_cache_usage_perc", labels...)
		e.add("vllm:prefix_cache_queries_total", float64(stats.PromptTokens), labels...)
		e.add("vllm:prefix_cache_hits_total", float64(stats.CachedTokens), labels...)
		e.add("vllm:prompt_tokens_total", float64(stats.PromptTokens), labels...)
		e.add("vllm:generation_tokens_total", float64(stats.GeneratedTokens), labels...)
		e.add("vllm:request_success_total", float64(stats.Finished), "engine", r.index, "finished_reason", "length", "model_name", p.config.Model)
		// vLLM counts one more block than it can use.
		e.add("vllm:cache_config_info", 1, "_block_size_resolved", "True", "block_size", p.reportedBlockSize(),
			"enable_prefix_caching", "True", "engine", r.index, "hash_block_size", "None", "num_gpu_blocks", stats.TotalBlocks+1)
		if r.peers != nil && stats.PromptTokens > 0 { // vLLM shows its tiers from its first step on
			e.add("vllm:kv_offload_config_info", 1, append(labels, "tier", "1:p2p")...)
			e.add("vllm:prompt_tokens_cached_by_source_total", float64(r.peers.pulled.Load()), append(labels, "source", "p2p")...)
		}
		if p.hasConnector() {
			e.add("vllm:nixl_bytes_transferred_count", float64(p.record.transfers.Load()), labels...)
		}
		awake := 1.0
		if p.Faults().Asleep {
			awake = 0
		}
		e.add("vllm:engine_sleep_state", awake, "engine", r.index, "model_name", p.config.Model, "sleep_state", "awake")
		busy, queued := r.busyAdapters()
		running, waiting = append(running, busy...), append(waiting, queued...)
	}
	e.add("vllm:lora_requests_info", unixSeconds(time.Now()), "max_lora", p.config.AdapterSlots,
		"running_lora_adapters", adapterLabel(running), "waiting_lora_adapters", adapterLabel(waiting))
	return e
}

func (p *process) sglangMetrics() *exposition {
	e := p.newExposition()
	for _, r := range p.ranks {
		e.addLoad(r, "sglang:num_queue_reqs", "sglang:num_running_reqs", "sglang:token_usage",
			"dp_rank", r.index, "model_name", p.config.Model, "tp_rank", 0)
	}
	stats := p.Stats()
	e.add("sglang:prompt_tokens_total", float64(stats.PromptTokens), "model_name", p.config.Model)
	e.add("sglang:cached_tokens_total", float64(stats.CachedTokens), "model_name", p.config.Model)
	e.add("sglang:num_requests_total", float64(stats.Finished), "model_name", p.config.Model)
	e.add("sglang:cache_config_info", 1, "num_pages", p.config.CacheTokens/p.config.BlockSize, "page_size", p.reportedBlockSize())
	return e
}

func (p *process) trtMetrics() *exposition {
	e, stats, labels := p.newExposition(), p.Stats(), []any{"model_name", p.config.Model}
	e.add("trtllm_num_requests_waiting", float64(stats.Waiting), labels...)
	e.add("trtllm_num_requests_running", float64(stats.Running), labels...)
	e.add("trtllm_kv_cache_utilization", float64(stats.UsedBlocks)/float64(stats.TotalBlocks), labels...)
	e.add("trtllm_kv_cache_tokens_per_block", float64(p.reportedBlockSize()), labels...)
	e.add("trtllm_kv_cache_max_blocks", float64(stats.TotalBlocks/len(p.ranks)), labels...)
	return e
}

// adapterLabel lists names as vLLM's metric does.
func adapterLabel(names []string) string {
	slices.Sort(names)
	return strings.Join(slices.Compact(names), ",")
}
