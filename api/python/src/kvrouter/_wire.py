"""The router's JSON and event streams. Both clients share this, and it does no I/O."""

import json
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast
from urllib.parse import quote

import httpx

from kvrouter._types import (
    Candidate,
    Choice,
    Problem,
    Question,
    RouterError,
    Scope,
    Worker,
    WorkerAddress,
)

log = logging.getLogger("kvrouter")

QUERY = "/v1/router/query"
RESERVATIONS = "/v1/router/reservations"
WORKERS = "/v1/router/workers"
# Two renewals in a row can fail before a reservation expires.
RENEWALS_PER_TTL = 4

Target = str | WorkerAddress | Worker


def pin(worker: Target) -> dict[str, str]:
    """Return the header that sends a request to one worker, for any OpenAI client."""
    return {"x-kvrouter-worker": worker if isinstance(worker, str) else worker.id}


def bearer(token: str | None) -> dict[str, str]:
    # A token read from a file usually ends in a newline.
    return {"authorization": f"Bearer {token.strip()}"} if token else {}


def question_body(question: Question) -> dict[str, Any]:
    body: dict[str, Any] = {key: value for key, value in question.items() if value is not None}
    if unknown := body.keys() - Question.__optional_keys__:
        raise TypeError(f"unexpected argument {min(unknown)!r}")
    if len(body.keys() & {"prompt", "token_ids", "request"}) != 1:
        raise TypeError("give exactly one of prompt, token_ids and request")
    if "token_ids" in body:
        body["token_ids"] = [int(token) for token in body["token_ids"]]
    if "worker_ids" in body:
        if isinstance(body["worker_ids"], str):
            raise TypeError("worker_ids is a list of ids, not one id")
        body["worker_ids"] = list(body["worker_ids"])
        if not body["worker_ids"]:
            # The router would read an empty list as any worker.
            raise ValueError("worker_ids is empty; to allow every worker, leave it out")
    if "request" in body:
        request = body.pop("request")
        body["request_json"] = request if isinstance(request, str) else json.dumps(dict(request))
    return body


def token_question(token_ids: Sequence[int], lora_name: str | None, scope: Scope) -> Question:
    question = cast(Question, {"token_ids": token_ids, **scope})
    if lora_name:
        question["model"] = lora_name
    return question


class BlockSizes:
    """The workers' block sizes, which a query's answer lacks. A restart can change one, so they expire."""

    _SECONDS = 10

    def __init__(self) -> None:
        self._by_worker: dict[str, int] = {}
        self._expiry = 0.0

    def lack(self, best: Choice) -> bool:
        known = best.worker.id in self._by_worker and time.monotonic() < self._expiry
        return best.cached_tokens > 0 and not known

    def learn(self, data: Mapping[str, Any]) -> None:
        self._by_worker = {worker["id"]: worker["block_size"] for worker in data["workers"]}
        self._expiry = time.monotonic() + self._SECONDS

    def cached_blocks(self, best: Choice) -> int:
        size = self._by_worker.get(best.worker.id)  # None if it has just left, with its cache
        return best.cached_tokens // size if size else 0


def reservation_path(reservation_id: str) -> str:
    return f"{RESERVATIONS}/{quote(reservation_id, safe='')}"


def pinned_request(
    http_url: str | None,
    api_key: str | None,
    request: Mapping[str, Any],
    worker: Target,
    *,
    stream: bool,
) -> dict[str, Any]:
    """Return httpx's arguments for an OpenAI request through the router's client port."""
    if http_url is None:
        raise ValueError("to send requests, give the client http_url, the router's client port")
    if request.get("stream", stream) != stream:
        raise ValueError("call stream for a streamed response, and send for a whole one")
    path = "/v1/chat/completions" if "messages" in request else "/v1/completions"
    return {
        "method": "POST",
        "url": http_url.rstrip("/").removesuffix("/v1") + path,
        "headers": httpx.Headers(bearer(api_key) | pin(worker), encoding="utf-8"),
        "json": {**request, "stream": stream},
    }


def reply(response: httpx.Response) -> dict[str, Any]:
    """Return the JSON of a response that has been read, or raise its refusal."""
    try:
        body = response.json()
    except ValueError:
        body = None
    if response.is_success and isinstance(body, dict):
        return body
    wait = response.headers.get("retry-after", "")
    message = _message(body) or f"unexpected reply from {response.url}: {response.text[:200]}"
    raise RouterError(response.status_code, message, float(wait) if wait.isdecimal() else None)


def _message(body: object) -> str | None:
    """Find the message in an OpenAI error or a gRPC status."""
    if isinstance(body, dict):
        return _message(body.get("error") or body.get("message"))
    return body if isinstance(body, str) else None


class EventDecoder:
    """Turns a stream's bytes into chunks. httpx's iter_lines would also cut text at U+2028."""

    def __init__(self) -> None:
        self._partial_line = b""
        self._done = False

    def feed(self, data: bytes) -> Iterator[dict[str, Any]]:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            payload = line.removeprefix(b"data:").strip()
            if payload == b"[DONE]":
                self._done = True
                continue
            chunk = json.loads(payload)
            if chunk.get("error"):
                raise RouterError(httpx.codes.BAD_GATEWAY, _message(chunk) or "the stream failed")
            yield chunk

    def finish(self) -> None:
        if not self._done:
            raise RouterError(httpx.codes.BAD_GATEWAY, "the stream ended before it was complete")


def patience(renewal_interval: float) -> float:
    """Return the timeout of a reservation's calls, so that a hung one leaves time for the next."""
    return min(max(renewal_interval, 2), 10)


def is_gone(error: Exception) -> bool:
    return isinstance(error, RouterError) and error.status == httpx.codes.NOT_FOUND


def choice(data: Mapping[str, Any]) -> Choice:
    return Choice(
        worker=_address(data["worker"]),
        prompt_tokens=data["prompt_tokens"],
        cached_tokens=data["cached_tokens"],
        engine_model=data["engine_model"],
        cache_salt=data["cache_salt"],
        candidates=tuple(
            Candidate(_address(each["worker"]), each["cached_tokens"], float(each["cost"]))
            for each in data["candidates"]
        ),
        prefill=_address(data["prefill"]["worker"]) if data.get("prefill") else None,
    )


def _address(data: Mapping[str, Any]) -> WorkerAddress:
    return WorkerAddress(data["id"], int(data["instance_id"]), data["url"], data["dp_rank"])


def workers(data: Mapping[str, Any]) -> list[Worker]:
    return [
        Worker(
            id=each["id"],
            instance_id=int(each["instance_id"]),
            url=each["url"],
            model=each["model"],
            healthy=each["healthy"],
            draining=each["draining"],
            mode=each["mode"],
            cached_blocks=each["cached_blocks"],
            active_requests=each["active_requests"],
            adapters=tuple(each["adapters"]),
            problems=tuple(Problem(p["kind"], p["cause"], p["fix"]) for p in each["problems"]),
            prefill_tokens_per_second=each.get("prefill_tokens_per_second", 0.0),
            decode_tokens_per_second=each.get("decode_tokens_per_second", 0.0),
            role=each.get("role") or "both",
        )
        for each in data["workers"]
    ]
