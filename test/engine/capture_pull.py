"""Records two real vLLM servers that pull from each other, as test data for the Go packages.

Usage: capture_pull.py FILE. The README.md beside that file describes it.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

from adapters import write_adapter
from capture import EventRecorder, tokens, write_list
from connectors import PEER_TIER, ConnectedEngine, running
from servers import http


def record(engines: list[ConnectedEngine], scratch: Path) -> list[dict[str, Any]]:
    recorders, calls = [EventRecorder(engine) for engine in engines], []

    def send(server: int, name: str, prompt: list[int], pull: bool = False, **fields: str) -> None:
        source = engines[1 - server].as_source() if pull else {}
        recorders[server].complete(name, prompt, **fields, **source)
        call = recorders[server].steps.pop()
        calls.append(call | {"request": fields, "server": server, "pull": pull})

    load = {"lora_name": "tuned", "lora_path": str(write_adapter(scratch / "tuned", seed=1))}
    for engine in engines:
        http.post(f"{engine.url}/v1/load_lora_adapter", json=load).raise_for_status()
    send(0, "compute", tokens(2000, 70))
    send(1, "open the link", tokens(2000, 70), pull=True)
    send(0, "compute", tokens(3000, 70))
    send(1, "pull", tokens(3000, 90), pull=True)
    send(0, "pull the rest back", tokens(3000, 100), pull=True)
    send(1, "pull from a cold peer", tokens(4000, 70), pull=True)
    send(0, "compute", tokens(5000, 64))
    send(1, "pull whole blocks", tokens(5000, 64), pull=True)
    send(0, "compute", tokens(6000, 70), cache_salt="tenant-a")
    send(1, "pull with another salt", tokens(6000, 70), pull=True, cache_salt="tenant-b")
    send(1, "pull with a salt", tokens(6000, 70), pull=True, cache_salt="tenant-a")
    send(0, "compute", tokens(7000, 70), model="tuned")
    send(1, "pull without the adapter", tokens(7000, 70), pull=True)
    send(1, "pull with an adapter", tokens(7000, 70), pull=True, model="tuned")
    engines[1].clear_cache()
    send(1, "first after a clear", tokens(8000, 20))
    send(1, "reuse the host's copy of a pull", tokens(3000, 70))
    return calls


def main() -> None:
    with tempfile.TemporaryDirectory() as name, running(Path(name), PEER_TIER, "a", "b") as engines:
        write_list(Path(sys.argv[1]), record(engines, Path(name)))


if __name__ == "__main__":
    main()
