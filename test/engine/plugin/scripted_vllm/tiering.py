"""vLLM's tiered offloading, with memmove in place of the copies between a GPU and its host."""

import ctypes
from collections.abc import Iterator
from pathlib import Path

from vllm.v1.kv_offload.base import (
    CanonicalKVCaches,
    DevicePointers,
    OffloadingWorker,
    TransferResult,
)
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.tiering.manager import TieringOffloadingManager
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec


class CopyingWorker(OffloadingWorker):
    """Serves one cache group, with one block in each chunk."""

    def __init__(self, caches: CanonicalKVCaches, region: SharedOffloadRegion) -> None:
        self.region = region
        views = [region.create_next_worker_view(t.page_size_bytes) for t in caches.tensors]
        self._views = [views[ref.tensor_idx] for ref in caches.group_data_refs[0]]
        self._finished: list[TransferResult] = []

    def submit_store(self, job_id: int, device: DevicePointers, host: CPULoadStoreSpec) -> bool:
        for on_device, on_host, size in self._pages(device, host):
            ctypes.memmove(on_host, on_device, size)
        self._finished.append(TransferResult(job_id, success=True))
        return True

    def submit_load(
        self, job_id: int, host: CPULoadStoreSpec, device: DevicePointers, expedited: bool = False
    ) -> bool:
        for on_device, on_host, size in self._pages(device, host):
            ctypes.memmove(on_device, on_host, size)
        self._finished.append(TransferResult(job_id, success=True))
        return True

    def get_finished(self) -> list[TransferResult]:
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids: set[int]) -> None:
        """Every copy ends before its submission returns."""

    def _pages(self, device: DevicePointers, host: CPULoadStoreSpec) -> Iterator[tuple[int, ...]]:
        on_host = [view[chunk].data_ptr() for view in self._views for chunk in host.chunk_ids]
        return zip(device.ptrs.tolist(), on_host, device.sizes.tolist(), strict=True)


class CopyingTieringSpec(TieringOffloadingSpec):
    """Name it with `spec_name` and `spec_module_path`."""

    def get_worker(self, kv_caches: CanonicalKVCaches) -> OffloadingWorker:
        region = SharedOffloadRegion(
            engine_id=self.config.engine_id,
            num_chunks=self.num_chunks,
            rank=0,
            kv_bytes_per_chunk=self.kv_bytes_per_chunk,
            cpu_page_size=self.cpu_page_size_per_worker,
        )
        return CopyingWorker(kv_caches, region)

    def get_manager(self) -> TieringOffloadingManager:
        """The scheduler maps the region last, and then a killed server need not leave its file."""
        manager = super().get_manager()
        Path(self._scheduler_mmap.mmap_path).unlink(missing_ok=True)
        return manager
