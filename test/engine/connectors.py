"""vLLM servers whose real connectors move KV over TCP, on loopback only."""

import json
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from servers import Engine, free_address

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
PEER_TIER = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {
        "spec_name": "CopyingTieringSpec",
        "spec_module_path": "scripted_vllm.tiering",
        "cpu_bytes_to_use": 48 << 20,  # twice the cache
        "offload_prompt_only": False,
        "tier_poll_interval_s": 0.02,  # or an idle server keeps a core busy
        "secondary_tiers": [{"type": "p2p", "num_threads": 1}],
    },
}


class ConnectedEngine(Engine):
    """A server with KV tensors, which logs whose slots each request reused."""

    def __init__(self, name: str, folder: Path, connector: dict[str, Any]) -> None:
        self.peer_address = free_address()
        host, port = self.peer_address.split(":")
        self.number = int(port)
        self._slot_log = folder / f"slots-{name}.jsonl"
        self._slot_log.touch()
        slots = {"server": self.number, "log": str(self._slot_log)}
        flags = (
            *("--hf-overrides", json.dumps({"num_hidden_layers": 2})),
            *("--kv-transfer-config", json.dumps(connector)),
            *("--additional-config", json.dumps({"slots": slots})),
        )
        env = {
            "UCX_TLS": "tcp",
            "UCX_NET_DEVICES": "lo",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": host,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": port,
            "VLLM_P2P_SIDE_CHANNEL_HOST": host,
            "VLLM_P2P_SIDE_CHANNEL_PORT": port,
        }
        super().__init__(name, folder, flags=flags, env=env)

    def as_source(self) -> dict[str, Any]:
        """Return the members that have a request to another server pull from this one."""
        source = {
            "kv_request_id": uuid.uuid4().hex,
            "remote_host": self.peer_address.split(":")[0],
            "remote_port": self.number,
        }
        return {"kv_transfer_params": {"remote_kv_source": source}}

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Stop the scheduler and the connector, while the HTTP server goes on taking requests."""
        children = psutil.Process(self.pid).children()
        for child in children:
            child.suspend()
        try:
            yield
        finally:
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.resume()

    def admissions(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._slot_log.read_text().splitlines()]

    def reused_from(self, other: "ConnectedEngine") -> int:
        """Count the tokens whose KV the latest request here had from other, and check them."""
        latest = self.admissions()[-1]
        assert latest["wrong"] == 0, f"{self.name} reused KV that is not the prompt's: {latest}"
        return int(latest["reused"].get(str(other.number), 0))


@contextmanager
def running(
    folder: Path, connector: dict[str, Any], *names: str
) -> Iterator[list[ConnectedEngine]]:
    with ExitStack() as stack:
        started = []
        for name in names:
            started.append(ConnectedEngine(name, folder, connector))
            stack.callback(started[-1].stop)
        for engine in started:
            engine.wait_until_ready()
        yield started
