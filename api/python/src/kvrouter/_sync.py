"""The blocking client."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, Unpack

import httpx

from kvrouter import _rollouts, _wire
from kvrouter._base import BaseClient
from kvrouter._rollouts import AliasTarget, Lora
from kvrouter._types import Choice, Question, RouterError, Scope, Worker


class Client(BaseClient[httpx.Client]):
    """A connection to a router. Threads may share it.

    admin_url and token are for query, reserve and workers. http_url and api_key are the client
    port's, for send and stream. Times are in seconds; generation_timeout bounds each wait for a
    model's output.
    """

    _connection = httpx.Client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections."""
        self._admin.close()
        self._http.close()

    def workers(self) -> list[Worker]:
        """Return every worker, in order of id."""
        return _wire.workers(_wire.reply(self._admin.get(_wire.WORKERS)))

    def loras(self) -> list[Lora]:
        """Return every adapter, with its canary's figures."""
        data = _wire.reply(self._admin.get(_rollouts.LORAS))
        return [_rollouts.lora(each) for each in data["loras"]]

    def add_lora(
        self,
        name: str,
        uri: str,
        *,
        base_model: str = "",
        canary_percent: float | None = None,
        min_workers: int | None = None,
    ) -> Lora:
        """Once a worker has loaded the files, make them current, or else the name's canary."""
        body = _rollouts.lora_body(name, uri, base_model, canary_percent, min_workers)
        return self._change_lora(_rollouts.LORAS, body)

    def set_canary(self, name: str, percent: float) -> Lora:
        """Change the share of new conversations that an adapter's canary gets."""
        path = _rollouts.path(_rollouts.LORAS, name, "/canary")
        return self._change_lora(path, {"canary_percent": percent})

    def promote_lora(self, name: str) -> Lora:
        """Make an adapter's canary its current version."""
        return self._change_lora(_rollouts.path(_rollouts.LORAS, name, "/promote"), {})

    def abort_lora(self, name: str) -> Lora:
        """End an adapter's canary, and keep its current version."""
        return self._change_lora(_rollouts.path(_rollouts.LORAS, name, "/abort"), {})

    def _change_lora(self, path: str, body: Mapping[str, Any]) -> Lora:
        response = self._admin.post(path, json=body, timeout=self._http.timeout)
        return _rollouts.lora(_wire.reply(response)["lora"])

    def aliases(self) -> dict[str, list[AliasTarget]]:
        """Return the targets of each alias, with their figures."""
        return _rollouts.aliases(_wire.reply(self._admin.get(_rollouts.ALIASES)))

    def set_alias(self, name: str, weights: Mapping[str, float]) -> None:
        """Share a name's conversations among base models and adapters, by weight."""
        body = _rollouts.alias_body(name, weights)
        _wire.reply(self._admin.post(_rollouts.ALIASES, json=body))

    def remove_alias(self, name: str) -> None:
        """Undo set_alias."""
        _wire.reply(self._admin.delete(_rollouts.path(_rollouts.ALIASES, name)))

    def query(self, **question: Unpack[Question]) -> Choice:
        """Return the best worker for a prompt. This changes nothing in the router."""
        response = self._admin.post(_wire.QUERY, json=_wire.question_body(question))
        return _wire.choice(_wire.reply(response))

    def best_worker(
        self, token_ids: Sequence[int], *, lora_name: str | None = None, **scope: Unpack[Scope]
    ) -> tuple[int, int, int]:
        """Query as Dynamo does: return the worker's instance id, its rank, and the cached blocks."""
        best = self.query(**_wire.token_question(token_ids, lora_name, scope))
        if self._block_sizes.lack(best):
            self._block_sizes.learn(_wire.reply(self._admin.get(_wire.WORKERS)))
        return best.worker.instance_id, best.worker.dp_rank, self._block_sizes.cached_blocks(best)

    @contextmanager
    def reserve(
        self, *, ttl_seconds: int = 60, **question: Unpack[Question]
    ) -> Iterator["Reservation"]:
        """Book a prompt on the best worker for as long as the with block lasts.

        A thread renews the booking. If this process dies, it ends within ttl_seconds.
        """
        body = _wire.question_body(question) | {"ttl_seconds": ttl_seconds}
        data = _wire.reply(self._admin.post(_wire.RESERVATIONS, json=body))
        reservation = Reservation(self._admin, data)
        try:
            yield reservation
        finally:
            reservation.release()

    def send(self, request: Mapping[str, Any], *, worker: _wire.Target) -> dict[str, Any]:
        """Send an OpenAI request through the router to one worker, and return the response.

        The router books the request itself, so it needs no reservation.
        """
        call = _wire.pinned_request(self._http_url, self._api_key, request, worker, stream=False)
        return _wire.reply(self._http.request(**call))

    @contextmanager
    def stream(
        self, request: Mapping[str, Any], *, worker: _wire.Target
    ) -> Iterator[Iterator[dict[str, Any]]]:
        """Like send, but give the response's chunks. Leaving the with block ends the request."""
        call = _wire.pinned_request(self._http_url, self._api_key, request, worker, stream=True)
        with self._http.stream(**call) as response:
            if not response.is_success:
                response.read()
                _wire.reply(response)
            yield _chunks(response)


def _chunks(response: httpx.Response) -> Iterator[dict[str, Any]]:
    decoder = _wire.EventDecoder()
    for data in response.iter_bytes():
        yield from decoder.feed(data)
    decoder.finish()


class Reservation:
    """A prompt's load, booked on choice.worker. Client.reserve makes one.

    Its methods log a failure and do not raise it: bookkeeping must not break a running request.
    """

    def __init__(self, admin: httpx.Client, data: Mapping[str, Any]) -> None:
        self.id: str = data["reservation_id"]
        self.choice = _wire.choice(data)
        self.lost = False
        """Whether the router has dropped the booking, as it does when it restarts."""
        self._admin = admin
        self._interval: float = data["ttl_seconds"] / _wire.RENEWALS_PER_TTL
        self._prefilled = False
        self._released = threading.Event()
        threading.Thread(target=self._renew, name="kvrouter-renew", daemon=True).start()

    def prefill_done(self) -> None:
        """Lift the prefill charge. Call it at the first token; later calls cost nothing."""
        if not self._prefilled:
            self._prefilled = True
            self._tell("POST", "/prefill-done")

    def release(self, *, unused: bool = False) -> None:
        """End the booking now. Pass unused if the worker never ran the prompt."""
        if not self._released.is_set():
            self._released.set()
            self._tell("DELETE", "?unused=true" if unused else "")

    def _renew(self) -> None:
        while not self._released.wait(self._interval) and not self.lost:
            self._tell("POST", "/renew")

    def _tell(self, method: str, action: str) -> None:
        path = _wire.reservation_path(self.id) + action
        try:
            _wire.reply(self._admin.request(method, path, timeout=_wire.patience(self._interval)))
        except (RouterError, httpx.TransportError) as error:
            if _wire.is_gone(error):
                if self._released.is_set():
                    return  # a renewal crossed the release
                self.lost = True
            _wire.log.warning("%s %s failed: %s", method, path, error)
