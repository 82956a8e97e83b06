"""What the router is asked, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict


class Scope(TypedDict, total=False):
    """Which caches a prompt is looked up in."""

    model: str
    """A base model or an adapter. Not needed if request names it, or only one is served."""
    cache_salt: str
    worker_ids: Sequence[str]
    """Choose only among these workers."""
    tenant: str


class Question(Scope, total=False):
    """The arguments of query and reserve. Give exactly one of prompt, token_ids and request."""

    prompt: str
    """Text, tokenized as for /v1/completions."""
    token_ids: Sequence[int]
    request: Mapping[str, Any] | str
    """A body for chat, completions, /v1/messages or /v1/responses, or its JSON."""
    endpoint: str
    """The route that request is for. If left out, it is told from the body's members."""


class RouterError(Exception):
    """The router refused a call. A failure to reach it is an httpx.TransportError instead."""

    def __init__(self, status: int, message: str, retry_after: float | None = None) -> None:
        super().__init__(status, message, retry_after)
        self.status = status
        self.message = message
        self.retry_after = retry_after
        """Seconds, if the router advises a retry."""

    def __str__(self) -> str:
        return f"{self.status}: {self.message}"


@dataclass(frozen=True)
class WorkerAddress:
    """One data-parallel rank of one worker."""

    id: str
    instance_id: int
    url: str
    dp_rank: int


@dataclass(frozen=True)
class Candidate:
    """A worker that could take the prompt. A lower cost is better."""

    worker: WorkerAddress
    cached_tokens: int
    cost: float


@dataclass(frozen=True)
class Choice:
    """The best worker for a prompt, and the best 32 candidates in order."""

    worker: WorkerAddress
    prompt_tokens: int
    cached_tokens: int
    engine_model: str
    cache_salt: str = field(repr=False)
    candidates: tuple[Candidate, ...]
    prefill: WorkerAddress | None = None
    """Set if the request should be split. `worker` then runs the decode leg."""

    def engine_request(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of an OpenAI body to send straight to the worker.

        It has the engine's name for the model and the effective salt. Without those the engine
        would look in another part of its cache than the router did.
        """
        body = {key: value for key, value in request.items() if key not in ("nvext", "cache_salt")}
        body["model"] = self.engine_model
        if self.cache_salt:
            body["cache_salt"] = self.cache_salt
        return body


@dataclass(frozen=True)
class Problem:
    """Something that costs a worker cache hits."""

    kind: str
    cause: str
    fix: str


@dataclass(frozen=True)
class Worker:
    """A worker as the router sees it."""

    id: str
    instance_id: int
    url: str
    model: str
    healthy: bool
    draining: bool
    mode: str
    """exact, partial or predicted."""
    cached_blocks: int
    active_requests: int
    adapters: tuple[str, ...]
    problems: tuple[Problem, ...]
    prefill_tokens_per_second: float = 0.0
    """As the router has learned it; 0 until it has."""
    decode_tokens_per_second: float = 0.0
    role: str = "both"
    """prefill, decode or both."""
