"""The worker: takes the real scheduler's batches and answers with a fixed text."""

import time
from dataclasses import dataclass, replace
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingConnectorMetadata,
    OffloadingWorkerMetadata,
)
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, MambaSpec
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

# Every prefix of this text tokenizes back to the ids that produced it, so the next turn of a chat
# reuses the blocks of the answer, as it usually does with a real model.
SCRIPT = (
    "The river runs past the old mill and under the stone bridge, where the children stop to "
    "watch the boats go by on their way to the sea. In the evening the lamps are lit, the market "
    "closes, and the town is quiet until the morning bell."
)
STEP_SECONDS = 0.002
LORA_MODULES = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


@dataclass
class Sequence:
    """What the worker must remember of a request."""

    prompt_tokens: int
    prefill_tokens: int  # more than the prompt when the request resumes after preemption
    recited: int  # tokens of the script that the prompt ends with


def finish_transfers(scheduler_output: SchedulerOutput) -> KVConnectorOutput | None:
    """Report each of a step's copies to and from host memory as done."""
    jobs = scheduler_output.kv_connector_metadata
    if not isinstance(jobs, OffloadingConnectorMetadata):
        return None
    done = dict.fromkeys([*jobs.load_jobs, *jobs.store_jobs], 1)
    return KVConnectorOutput(
        finished_recving={job.req_id for job in jobs.load_jobs.values() if not job.sync},
        kv_connector_worker_meta=OffloadingWorkerMetadata(completed_jobs=done),
    )


def layer_config(kind: str | int, spec: AttentionSpec) -> KVCacheLayerConfig:
    if kind == "full":
        return FullAttentionManager.layer_config(spec)
    if kind == "mamba":  # a state as large as a block of attention, which vLLM arranges too
        shape = (spec.page_size_bytes // spec.dtype.itemsize,)
        state = MambaSpec(block_size=spec.block_size, shapes=(shape,), dtypes=(spec.dtype,))
        return MambaManager.layer_config(state, enable_prefix_caching=True)
    return SlidingWindowManager.layer_config(spec, sliding_window=kind)


class ScriptedWorker(WorkerBase):
    """Holds no weights and no KV tensors. Size its cache with --num-gpu-blocks-override.

    With --additional-config '{"layers": ["full", 64, "mamba"]}', it is a hybrid model whose
    layers take turns at full attention, a sliding window of 64 tokens and a recurrent state.
    With '{"script": TEXT}' it recites that, and goes on from a part that ends the prompt.
    """

    def init_device(self) -> None:
        self._sequences: dict[str, Sequence] = {}
        self._adapters: set[int] = set()
        self._output = EMPTY_MODEL_RUNNER_OUTPUT

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        tokenizer = cached_tokenizer_from_config(self.model_config)
        own = self.vllm_config.additional_config.get("script")
        self._follows_prompt = own is not None
        self._script = [
            *tokenizer.encode(own or SCRIPT, add_special_tokens=False),
            tokenizer.eos_token_id,
        ]

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        for request_id in scheduler_output.finished_req_ids:
            self._sequences.pop(request_id, None)
        transfers = finish_transfers(scheduler_output)
        if not scheduler_output.total_num_scheduled_tokens:
            return replace(EMPTY_MODEL_RUNNER_OUTPUT, kv_connector_output=transfers)
        self._output = replace(self._forward(scheduler_output), kv_connector_output=transfers)
        return None  # like the GPU worker, hand the tokens over in sample_tokens

    def _forward(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput:
        running = scheduler_output.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for new in scheduler_output.scheduled_new_reqs:
            self._sequences[new.req_id] = Sequence(
                new.prompt_len,
                len(new.prefill_token_ids),
                self._recited(list(new.prefill_token_ids[: new.prompt_len])),
            )
            computed[new.req_id] = new.num_computed_tokens

        scheduled = scheduler_output.num_scheduled_tokens
        time.sleep(STEP_SECONDS)
        return ModelRunnerOutput(
            req_ids=list(scheduled),
            sampled_token_ids=[
                self._next_token(self._sequences[request_id], computed[request_id] + count)
                for request_id, count in scheduled.items()
            ],
        )

    def sample_tokens(self, grammar_output: Any) -> ModelRunnerOutput:
        return self._output

    def _next_token(self, sequence: Sequence, computed: int) -> list[int]:
        if computed < sequence.prefill_tokens:
            return []
        position = sequence.recited + computed - sequence.prompt_tokens
        return [self._script[position % len(self._script)]]

    def _recited(self, prompt: list[int]) -> int:
        lengths = range(len(self._script) - 1, 0, -1) if self._follows_prompt else range(0)
        return next((n for n in lengths if prompt[-n:] == self._script[:n]), 0)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read and check the files with vLLM's own loader, then drop the weights."""
        try:
            peft = PEFTHelper.from_local_dir(lora_request.lora_path, None)
            peft.validate_legal(self.lora_config)
            LoRAModel.from_local_checkpoint(
                lora_request.lora_path,
                LORA_MODULES,
                peft,
                lora_model_id=lora_request.lora_int_id,
                device="cpu",
            )
        except FileNotFoundError as error:
            raise LoRAAdapterNotFoundError(
                lora_request.lora_name, lora_request.lora_path
            ) from error
        self._adapters.add(lora_request.lora_int_id)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        known = lora_id in self._adapters
        self._adapters.discard(lora_id)
        return known

    def list_loras(self) -> set[int]:
        return set(self._adapters)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=self.model_config.get_num_kv_heads(self.parallel_config),
            head_size=self.model_config.get_head_size(),
            dtype=self.model_config.dtype,
        )
        pattern = self.vllm_config.additional_config.get("layers", ["full"])
        kinds = [layer_config(kind, spec) for kind in pattern]
        layers = self.model_config.get_num_layers(self.parallel_config)
        return {f"model.layers.{i}.self_attn.attn": kinds[i % len(kinds)] for i in range(layers)}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def determine_available_memory(self) -> int:
        return 1 << 30

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """There are no tensors to allocate."""

    def get_kv_connector_handshake_metadata(self) -> Any:
        """Offloading has no peer to greet."""

    def reset_encoder_cache(self) -> None:
        """There is no encoder."""
