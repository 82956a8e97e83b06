"""KV tensors whose slots say what they were computed from, so that a transfer can be checked."""

import json
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from vllm.v1.core.sched.output import NewRequestData


@dataclass
class Held:
    """A request's blocks, and what belongs in their slots."""

    blocks: list[int]
    digests: list[int]  # of the adapter, and then of each longer prefix
    wrong: int = 0  # reused slots that held something else

    def extend(self, tokens: list[int]) -> None:
        for token in tokens:
            self.digests.append(zlib.crc32(token.to_bytes(4), self.digests[-1]))


class Slots:
    """Like real KV, a slot depends on the adapter and on every token up to its own.

    It also names the server that computed it. Each request adds a line to the log, with the
    reused tokens of each such server and the number of wrong ones.
    """

    def __init__(self, caches: dict[str, torch.Tensor], server: int, log: Path) -> None:
        # Each is [block, head, slot, content], and only the first two words of content are used.
        self._layers = [cache.view(torch.int32)[..., :2] for cache in caches.values()]
        self._block_size = self._layers[0].shape[2]
        self._server = server
        self._log = log
        self.requests: dict[str, Held] = {}

    def admit(self, new: NewRequestData) -> None:
        """Check the slots that a request reuses, in every layer and head."""
        adapter = new.lora_request.lora_name if new.lora_request else ""
        held = Held(list(new.block_ids[0]), [zlib.crc32(adapter.encode())])
        held.extend(list(new.prefill_token_ids))
        self.requests[new.req_id] = held
        blocks, offsets, words = self._locate(held, 0, new.num_computed_tokens)
        found = torch.cat([layer[blocks, :, offsets] for layer in self._layers], dim=1)
        held.wrong = int((found[..., 0] != words[..., 0]).any(dim=1).sum())
        line = {
            "prompt_tokens": new.prompt_len,
            "reused": Counter(found[:, 0, 1].tolist()),
            "wrong": held.wrong,
        }
        with self._log.open("a") as log:
            print(json.dumps(line), file=log)

    def compute(self, request_id: str, start: int, end: int) -> None:
        blocks, offsets, words = self._locate(self.requests[request_id], start, end)
        for layer in self._layers:
            layer[blocks, :, offsets] = words

    def _locate(self, held: Held, start: int, end: int) -> tuple[torch.Tensor, ...]:
        positions = torch.arange(start, end)
        blocks = torch.tensor(held.blocks)[positions // self._block_size]
        words = [(digest >> 1, self._server) for digest in held.digests[start + 1 : end + 1]]
        column = torch.tensor(words, dtype=torch.int32).view(end - start, 1, 2)
        return blocks, positions % self._block_size, column
