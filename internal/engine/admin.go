package engine

import (
	"slices"
	"strings"
)

// adminRoutes name the routes that change an engine, show its settings and other clients' work,
// or take a request's adapter from somewhere else than model.
var adminRoutes = strings.Fields(`
	abort_request abort_requests adapters add_external_corpus checkpoint close_session collective_rpc configure_logging
	continue_generation dump_expert_distribution_record dumper energy_metrics fault_tolerance flush_cache freeze_gc
	get_hicache_l3_cache_layout get_load get_remote_instance_transfer_engine_info get_server_info get_world_size health_generate hicache
	invocations is_paused is_scaling_elastic_ep is_sleeping kv_cache_events kv_event_sources list_external_corpora load
	load_lora_adapter load_lora_adapter_from_tensors loads metrics open_session pause pause_generation pd_role_switch perf_metrics
	prometheus release_kv_cache_memory release_memory release_memory_occupation remote_instance_transfer_engine_info
	remove_external_corpus reset_encoder_cache reset_mm_cache reset_prefix_cache resume resume_memory resume_memory_occupation
	scale_elastic_ep server_info set_internal_state set_trace_level sleep slow_down start_expert_distribution_record start_profile
	steady_clock_offset stop_expert_distribution_record stop_profile unified_cache unload_lora_adapter wake_up`)

// IsAdminRoute reports whether a path has the name of some engine's admin route, in any case and under any prefix.
func IsAdminRoute(path string) bool {
	segments := strings.Split(strings.ReplaceAll(strings.ToLower(path), "-", "_"), "/")
	return slices.ContainsFunc(segments, func(segment string) bool {
		// Engines have some twenty routes that read or replace weights, and add more.
		return slices.Contains(adminRoutes, segment) || strings.Contains(segment, "weight")
	})
}
