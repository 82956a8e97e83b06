"""Records what SGLang's own radix cache and event publisher send.

Run it where the sglang package imports; it needs no GPU:

    python capture.py > captured.json

Each run is a fresh cache. Each step has a prompt, the tokens that the cache matched
before it took the prompt, and the message that was published, as frames in hex.
"""

import json
import sys
import tempfile
import time
from array import array
from typing import Any
from unittest.mock import MagicMock

import zmq
from sglang.srt.disaggregation.kv_events import KVEventBatch, ZmqEventPublisher
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.events import KvEventLoraNames
from sglang.srt.mem_cache.radix_cache import RadixCache, RadixKey

ADAPTER_ID = "0" * 32
TRUNK = list(range(100, 113))
BRANCH = [*TRUNK[:9], *range(200, 208)]

# A prompt, an adapter, a salt, and how many tokens to evict afterwards (-1 flushes).
STEPS = [
    (TRUNK, "", "", 0),
    (BRANCH, "", "", 0),
    (TRUNK, "", "s", 0),
    (TRUNK, "tuned", "", 0),
    (TRUNK, "tuned", "s", 0),
    (BRANCH, "tuned", "s", 0),
    (BRANCH, "", "s", 0),
    (BRANCH, "tuned", "", 20),
    (TRUNK, "", "", 0),
    (BRANCH, "", "", 0),
    (BRANCH, "tuned", "", -1),
    (BRANCH, "tuned", "", 0),
]


def record(page_size: int, eagle: bool, folder: str) -> dict[str, Any]:
    names = KvEventLoraNames()
    names.register(MagicMock(lora_id=ADAPTER_ID, extra_key=ADAPTER_ID), "tuned")
    cache = RadixCache.create_simulated(
        mock_allocator=MagicMock(page_size=page_size, device="cpu"),
        page_size=page_size,
        enable_kv_cache_events=True,
        kv_event_lora_names=names,
    )
    cache.is_eagle = eagle
    events, replay = f"ipc://{folder}/events", f"ipc://{folder}/replay"
    publisher = ZmqEventPublisher(0, endpoint=events, replay_endpoint=replay)
    subscriber = zmq.Context.instance().socket(zmq.SUB)
    subscriber.rcvtimeo = 10_000
    subscriber.connect(events)
    subscriber.subscribe(b"")
    time.sleep(1)  # a publisher does not say when a subscription has reached it

    steps = []
    for prompt, adapter, salt, evict in STEPS:
        scope = {"extra_key": ADAPTER_ID if adapter else None, "cache_salt": salt}
        match = cache.match_prefix(MatchPrefixParams(key=RadixKey(array("q", prompt), **scope)))
        cache.insert(InsertParams(key=RadixKey(array("q", prompt), **scope)))
        if evict < 0:
            cache.reset()
        elif evict > 0:
            cache.evict(EvictParams(num_tokens=evict))
        publisher.publish(KVEventBatch(ts=time.time(), events=cache.kv_events.take()))
        message = [frame.hex() for frame in subscriber.recv_multipart()]
        matched = match.device_prefix_len
        steps.append({"prompt": prompt, "adapter": adapter, "salt": salt, "matched": matched, "message": message})

    dealer = zmq.Context.instance().socket(zmq.DEALER)
    dealer.rcvtimeo = 10_000
    dealer.connect(replay)
    dealer.send_multipart([b"", (len(STEPS) - 1).to_bytes(8, "big")])
    replayed = [[frame.hex() for frame in dealer.recv_multipart()] for _ in range(2)]
    publisher.shutdown()
    return {"page_size": page_size, "eagle": eagle, "steps": steps, "replay_of_last": replayed}


def main() -> None:
    runs = []
    for page_size, eagle in [(1, False), (4, False), (4, True)]:
        with tempfile.TemporaryDirectory() as folder:
            runs.append(json.dumps(record(page_size, eagle, folder)))
    sys.stdout.write("[\n" + ",\n".join(runs) + "\n]\n")


if __name__ == "__main__":
    main()
