"""The platform: a device with no kernels, whose workers are scripted."""

from typing import TYPE_CHECKING

import torch
from vllm.platforms.interface import Platform, PlatformEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class ScriptedPlatform(Platform):
    """Keeps the generic defaults of vLLM, such as asynchronous scheduling."""

    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        worker = "worker.ScriptedWorker"
        if "slots" in vllm_config.additional_config:
            worker = "transferring.TransferringWorker"
        vllm_config.parallel_config.worker_cls = f"scripted_vllm.{worker}"

    @classmethod
    def get_attn_backend_cls(cls, *args: object, **kwargs: object) -> str:
        return "scripted_vllm.transferring.NoAttention"

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """NIXL is given no core of its own."""
        return []

    @classmethod
    def import_kernels(cls) -> None:
        """There are none to import."""

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """Every data-parallel rank runs on the CPU."""

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "scripted"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return 1 << 30

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False
