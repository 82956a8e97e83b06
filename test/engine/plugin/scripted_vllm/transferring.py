"""The worker for vLLM's real connectors: it holds KV tensors, which they move."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from nixl import _bindings as nixl
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized, get_kv_transfer_group
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import get_kv_connector
from vllm.v1.worker.utils import allocate_kv_cache

from scripted_vllm.slots import Slots
from scripted_vllm.worker import ScriptedWorker

_new_agent = nixl.nixlAgent


def _quiet_agent(name: str, config: Any) -> Any:
    config.pthrDelay = 20_000  # microseconds; with 0, each of its threads keeps a core busy
    return _new_agent(name, config)


nixl.nixlAgent = _quiet_agent


class NoAttention(AttentionBackend):
    """Peers compare the names of their backends."""

    @staticmethod
    def get_name() -> str:
        return "SCRIPTED"


class TransferringWorker(ScriptedWorker):
    """Chosen by --additional-config '{"slots": {"server": NUMBER, "log": PATH}}'.

    As a model would, it answers with nonsense from KV that is not the prompt's.
    """

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        settings = self.vllm_config.additional_config["slots"]
        log = Path(settings["log"])
        with set_current_vllm_config(self.vllm_config):
            # A file as the meeting point, because torch's own listens on every interface.
            meeting = Path(tempfile.mkdtemp(dir=log.parent)) / "ranks"
            init_distributed_environment(1, 0, meeting.as_uri(), 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
            ensure_kv_transfer_initialized(self.vllm_config, kv_cache_config)
            layout = self.cache_config.get_resolved_kv_cache_layout()
            caches = allocate_kv_cache(kv_cache_config, torch.device("cpu"), layout)
            self._connector = get_kv_connector(self.vllm_config, caches)
        self._connector._polls = False  # or it keeps results for the GPU runner to collect
        self._slots = Slots(caches, settings["server"], log)

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], Any] | None:
        metadata = get_kv_transfer_group().get_handshake_metadata()
        return None if metadata is None else {(0, 0): metadata}

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        for request_id in scheduler_output.finished_req_ids:
            self._sequences.pop(request_id, None)
            self._slots.requests.pop(request_id, None)
        if not scheduler_output.total_num_scheduled_tokens:
            return self._connector.no_forward(scheduler_output)

        self._connector.pre_forward(scheduler_output)
        output = self._forward(scheduler_output)
        self._fill_slots(scheduler_output, output)
        self._connector.finish_forward()
        transfers = self._connector.post_forward(scheduler_output.finished_req_ids)
        self._output = replace(output, kv_connector_output=transfers)
        return None

    def _fill_slots(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        running = step.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for request_id, added in zip(running.req_ids, running.new_block_ids, strict=True):
            self._slots.requests[request_id].blocks += added[0] if added else []
        for new in step.scheduled_new_reqs:
            self._slots.admit(new)
            computed[new.req_id] = new.num_computed_tokens
        for request_id, sampled in zip(output.req_ids, output.sampled_token_ids, strict=True):
            start, held = computed[request_id], self._slots.requests[request_id]
            self._slots.compute(request_id, start, start + step.num_scheduled_tokens[request_id])
            if sampled and held.wrong:
                sampled[0] += 1
            held.extend(sampled)
