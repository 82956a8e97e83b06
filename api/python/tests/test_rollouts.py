import asyncio
import inspect
import json
import struct

import pytest

from conftest import wait_for
from kvrouter import AsyncClient, Client, RouterError


def write_adapter(folder, weights):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 8}))
    tensor = {"dtype": "U8", "shape": [len(weights)], "data_offsets": [0, len(weights)]}
    header = json.dumps({"lora_A.weight": tensor}).encode()
    data = struct.pack("<Q", len(header)) + header + weights
    (folder / "adapter_model.safetensors").write_bytes(data)
    return folder.as_uri()


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_a_canary_and_an_alias_from_start_to_end(kind, fleet, router, tmp_path):
    name, admin = f"org/{kind.__name__}", kind(**fleet.settings | {"token": "admin-token"})
    one, two = write_adapter(tmp_path / "1", b"one"), write_adapter(tmp_path / "2", b"two")
    with asyncio.Runner() as runner:

        def done(result):
            return runner.run(result) if inspect.iscoroutine(result) else result

        def listed():
            return next(lora for lora in done(admin.loras()) if lora.name == name)

        first = done(admin.add_lora(name, one, min_workers=1))
        assert done(admin.add_lora(name, two, canary_percent=0)).canary.percent == 0
        canary = done(admin.set_canary(name, 100)).canary
        done(admin.set_alias("chat", {name: 1, "demo": 0}))
        router.send({"model": "chat", "prompt": "Hello", "max_tokens": 1}, worker="a")
        wait_for(lambda: listed().canary.canary_totals.requests == 1)
        assert listed().canary.current_totals.mean_duration_seconds is None
        assert [target.totals.requests for target in done(admin.aliases())["chat"]] == [1, 0]
        done(admin.remove_alias("chat"))

        assert done(admin.abort_lora(name)) == first
        with pytest.raises(RouterError, match="no canary"):
            done(admin.promote_lora(name))
        done(admin.add_lora(name, two, canary_percent=5))
        assert done(admin.promote_lora(name)).digest == canary.digest
        done(admin.close() if kind is Client else admin.aclose())
