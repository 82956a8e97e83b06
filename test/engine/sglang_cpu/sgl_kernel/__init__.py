"""Stands in for SGLang's CUDA kernels, so that its published wheel runs on any CPU.

SGLang imports the kernels by name, but on the CPU its layers use plain torch. Nothing above the
layers changes: the HTTP server, chat rendering, scheduler, radix cache and publisher are its own.
"""

import builtins
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"sgl_kernel.{name} needs a GPU")

    return missing


def _unpinned(make: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)


# The adapter layers pin memory, which torch refuses without a GPU.
torch.Tensor.pin_memory = lambda self, *_args, **_kwargs: self
torch.tensor = _unpinned(torch.tensor)
torch.zeros = _unpinned(torch.zeros)


def _copy_rows(
    src_layers: Sequence[torch.Tensor],
    dst_layers: Sequence[torch.Tensor],
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    **_layout: int,
) -> None:
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


# The hierarchical cache registers its host pool with CUDA, and copies to and from it on streams.
# SGLang imports that kernel only on a GPU, so here the name is found among the builtins.
builtins.transfer_kv_direct = _copy_rows  # type: ignore[attr-defined]
torch.cuda.cudart = lambda: SimpleNamespace(cudaHostRegister=lambda *_args: 0)
torch.cpu.Stream.synchronize = lambda _self: None

# The modules of Qwen's vision models look these up when they are imported.
for _name in (
    "fused_gdn_gating_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
    "fused_sigmoid_gating_delta_rule_update_cpu",
    "fused_sigmoid_mul_cpu",
):
    setattr(torch.ops.sgl_kernel, _name, __getattr__(_name))
