"""Streams that stay open through the router while a test stops or kills their servers."""

import json
import threading
from typing import Any

from connectors import ConnectedEngine
from servers import MODEL, Router, http, wait_for
from traffic import Request, prose

# Far below the router's own limits on a silent worker, which must not be what ends a wait.
PATIENCE_SECONDS = 90


def long_chat(seed: str, max_tokens: int = 8) -> Request:
    """Return a chat that is long enough for a transfer to pay."""
    messages = [{"role": "user", "content": prose(seed, 600)}]
    return {"model": MODEL, "messages": messages, "max_tokens": max_tokens}


class Stream:
    """Sends a chat at once, and reads its answer in the background."""

    def __init__(self, router: Router, request: Request) -> None:
        self._router = router
        self._request = request | {"stream": True, "stream_options": {"include_usage": True}}
        self._chunks: list[Any] = []
        self._id = ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        url, body = f"{self._router.url}/v1/chat/completions", self._request | {"ignore_eos": True}
        with http.stream("POST", url, json=body, timeout=PATIENCE_SECONDS) as response:
            self._id = response.headers["x-request-id"]
            for line in response.iter_lines():
                if "{" in line:
                    self._chunks.append(json.loads(line.removeprefix("data: ")))

    def wait_for_output(self) -> None:
        wait_for("a stream to begin", lambda: len(self._chunks) > 3, PATIENCE_SECONDS)

    def finish(self) -> list[Any]:
        """Check that the whole answer comes, and return the attempts that it took."""
        self._reader.join(PATIENCE_SECONDS)
        assert not self._reader.is_alive(), f"a request hangs (see {self._router.log})"
        assert self._chunks and not any("error" in c for c in self._chunks), self._chunks[-1:]
        assert self._chunks[-1]["usage"]["completion_tokens"] == self._request["max_tokens"]
        return list(self._router.admin(f"/v1/router/requests/{self._id}")["attempt_details"])


def wait_for_open(router: Router, engine: ConnectedEngine, count: int) -> None:
    """Wait until the router has so many requests booked on a server."""
    wait_for(
        f"{count} requests on {engine.name}",
        lambda: router.workers()[engine.name]["active_requests"] >= count,
    )
