"""NIXL itself, told that device memory is host memory. SGLang always calls its cache the first."""

import sys
from typing import Any

from nixl_cu13 import _api, _bindings

_new_agent = _bindings.nixlAgent


def _quiet_agent(name: str, config: Any) -> Any:
    config.pthrDelay = 20_000  # microseconds; with 0, each of its threads keeps a core busy
    return _new_agent(name, config)


_bindings.VRAM_SEG, _bindings.nixlAgent = _bindings.DRAM_SEG, _quiet_agent
sys.modules |= {"nixl._api": _api, "nixl._bindings": _bindings}
