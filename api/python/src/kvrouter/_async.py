"""The asyncio client."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self, Unpack

import httpx

from kvrouter import _rollouts, _wire
from kvrouter._base import BaseClient
from kvrouter._rollouts import AliasTarget, Lora
from kvrouter._types import Choice, Question, RouterError, Scope, Worker


class AsyncClient(BaseClient[httpx.AsyncClient]):
    """Client, for asyncio. The tasks of one event loop may share it."""

    _connection = httpx.AsyncClient

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections."""
        await self._admin.aclose()
        await self._http.aclose()

    async def workers(self) -> list[Worker]:
        """Return every worker, in order of id."""
        return _wire.workers(_wire.reply(await self._admin.get(_wire.WORKERS)))

    async def loras(self) -> list[Lora]:
        """Return every adapter, with its canary's figures."""
        data = _wire.reply(await self._admin.get(_rollouts.LORAS))
        return [_rollouts.lora(each) for each in data["loras"]]

    async def add_lora(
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
        return await self._change_lora(_rollouts.LORAS, body)

    async def set_canary(self, name: str, percent: float) -> Lora:
        """Change the share of new conversations that an adapter's canary gets."""
        path = _rollouts.path(_rollouts.LORAS, name, "/canary")
        return await self._change_lora(path, {"canary_percent": percent})

    async def promote_lora(self, name: str) -> Lora:
        """Make an adapter's canary its current version."""
        return await self._change_lora(_rollouts.path(_rollouts.LORAS, name, "/promote"), {})

    async def abort_lora(self, name: str) -> Lora:
        """End an adapter's canary, and keep its current version."""
        return await self._change_lora(_rollouts.path(_rollouts.LORAS, name, "/abort"), {})

    async def _change_lora(self, path: str, body: Mapping[str, Any]) -> Lora:
        response = await self._admin.post(path, json=body, timeout=self._http.timeout)
        return _rollouts.lora(_wire.reply(response)["lora"])

    async def aliases(self) -> dict[str, list[AliasTarget]]:
        """Return the targets of each alias, with their figures."""
        return _rollouts.aliases(_wire.reply(await self._admin.get(_rollouts.ALIASES)))

    async def set_alias(self, name: str, weights: Mapping[str, float]) -> None:
        """Share a name's conversations among base models and adapters, by weight."""
        body = _rollouts.alias_body(name, weights)
        _wire.reply(await self._admin.post(_rollouts.ALIASES, json=body))

    async def remove_alias(self, name: str) -> None:
        """Undo set_alias."""
        _wire.reply(await self._admin.delete(_rollouts.path(_rollouts.ALIASES, name)))

    async def query(self, **question: Unpack[Question]) -> Choice:
        """Return the best worker for a prompt. This changes nothing in the router."""
        response = await self._admin.post(_wire.QUERY, json=_wire.question_body(question))
        return _wire.choice(_wire.reply(response))

    async def best_worker(
        self, token_ids: Sequence[int], *, lora_name: str | None = None, **scope: Unpack[Scope]
    ) -> tuple[int, int, int]:
        """Query as Dynamo does: return the worker's instance id, its rank, and the cached blocks."""
        best = await self.query(**_wire.token_question(token_ids, lora_name, scope))
        if self._block_sizes.lack(best):
            self._block_sizes.learn(_wire.reply(await self._admin.get(_wire.WORKERS)))
        return best.worker.instance_id, best.worker.dp_rank, self._block_sizes.cached_blocks(best)

    @asynccontextmanager
    async def reserve(
        self, *, ttl_seconds: int = 60, **question: Unpack[Question]
    ) -> AsyncIterator["AsyncReservation"]:
        """Book a prompt on the best worker for as long as the async with block lasts.

        A task renews the booking. If this process dies, it ends within ttl_seconds.
        """
        body = _wire.question_body(question) | {"ttl_seconds": ttl_seconds}
        data = _wire.reply(await self._admin.post(_wire.RESERVATIONS, json=body))
        reservation = AsyncReservation(self._admin, data)
        try:
            yield reservation
        finally:
            await reservation.release()

    async def send(self, request: Mapping[str, Any], *, worker: _wire.Target) -> dict[str, Any]:
        """Send an OpenAI request through the router to one worker, and return the response.

        The router books the request itself, so it needs no reservation.
        """
        call = _wire.pinned_request(self._http_url, self._api_key, request, worker, stream=False)
        return _wire.reply(await self._http.request(**call))

    @asynccontextmanager
    async def stream(
        self, request: Mapping[str, Any], *, worker: _wire.Target
    ) -> AsyncIterator[AsyncIterator[dict[str, Any]]]:
        """Like send, but give the response's chunks. Leaving the block ends the request."""
        call = _wire.pinned_request(self._http_url, self._api_key, request, worker, stream=True)
        async with self._http.stream(**call) as response:
            if not response.is_success:
                await response.aread()
                _wire.reply(response)
            yield _chunks(response)


async def _chunks(response: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    decoder = _wire.EventDecoder()
    async for data in response.aiter_bytes():
        for chunk in decoder.feed(data):
            yield chunk
    decoder.finish()


class AsyncReservation:
    """A prompt's load, booked on choice.worker. AsyncClient.reserve makes one.

    Its methods log a failure and do not raise it: bookkeeping must not break a running request.
    """

    def __init__(self, admin: httpx.AsyncClient, data: Mapping[str, Any]) -> None:
        self.id: str = data["reservation_id"]
        self.choice = _wire.choice(data)
        self.lost = False
        """Whether the router has dropped the booking, as it does when it restarts."""
        self._admin = admin
        self._interval: float = data["ttl_seconds"] / _wire.RENEWALS_PER_TTL
        self._prefilled = False
        self._released = False
        self._renewer = asyncio.create_task(self._renew())

    async def prefill_done(self) -> None:
        """Lift the prefill charge. Call it at the first token; later calls cost nothing."""
        if not self._prefilled:
            self._prefilled = True
            await self._tell("POST", "/prefill-done")

    async def release(self, *, unused: bool = False) -> None:
        """End the booking now. Pass unused if the worker never ran the prompt."""
        if not self._released:
            self._released = True
            self._renewer.cancel()
            # Shielded, so that a task that is being cancelled still frees its worker.
            await asyncio.shield(self._tell("DELETE", "?unused=true" if unused else ""))

    async def _renew(self) -> None:
        while not self._released and not self.lost:
            await asyncio.sleep(self._interval)
            await self._tell("POST", "/renew")

    async def _tell(self, method: str, action: str) -> None:
        path = _wire.reservation_path(self.id) + action
        timeout = _wire.patience(self._interval)
        try:
            _wire.reply(await self._admin.request(method, path, timeout=timeout))
        except (RouterError, httpx.TransportError) as error:
            if _wire.is_gone(error):
                if self._released:
                    return  # a call crossed the release
                self.lost = True
            _wire.log.warning("%s %s failed: %s", method, path, error)
