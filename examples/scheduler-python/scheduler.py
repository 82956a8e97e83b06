"""An external scheduler: kvrouter picks and books a worker, and this program calls it directly.

    pip install ./api/python
    kvrouter demo   # in another terminal
    python examples/scheduler-python/scheduler.py

It holds a few conversations at once. Each one's later turns find its history in a worker's cache.
KVROUTER_TOKEN and WORKER_KEY give the keys, where the router and the workers need them.
"""

import argparse
import asyncio
import json
import os
from typing import Any

import httpx

from kvrouter import AsyncClient, AsyncReservation

TOPICS = ("tides", "glaciers", "volcanoes")
QUESTIONS = ("What are they?", "What causes them?", "How are they measured?")


async def generate(
    workers: httpx.AsyncClient, reservation: AsyncReservation, request: dict[str, Any]
) -> str:
    """Stream one answer from the reserved worker."""
    choice = reservation.choice
    answer = ""
    async with workers.stream(
        "POST",
        choice.worker.url + "/v1/chat/completions",
        json=choice.engine_request(request) | {"stream": True},
        headers={"X-data-parallel-rank": str(choice.worker.dp_rank)},
    ) as response:
        response.raise_for_status()
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                await reservation.prefill_done()
                for part in json.loads(line.removeprefix("data: "))["choices"]:
                    answer += part["delta"].get("content") or ""
    return answer


async def converse(router: AsyncClient, workers: httpx.AsyncClient, model: str, topic: str) -> None:
    messages = [{"role": "system", "content": f"You teach a class about {topic}. " * 40}]
    for turn, question in enumerate(QUESTIONS, start=1):
        messages.append({"role": "user", "content": question})
        request = {"model": model, "messages": messages, "max_tokens": 16}
        async with router.reserve(request=request) as reservation:
            try:
                answer = await generate(workers, reservation, request)
            except (httpx.ConnectError, httpx.HTTPStatusError):
                await reservation.release(unused=True)
                raise
        messages.append({"role": "assistant", "content": answer})
        choice = reservation.choice
        print(
            f"{topic} turn {turn}: worker {choice.worker.id} "
            f"had {choice.cached_tokens} of {choice.prompt_tokens} tokens"
        )


async def main() -> None:
    parser = argparse.ArgumentParser(description="Schedule a few conversations with kvrouter.")
    parser.add_argument("--admin", default="http://127.0.0.1:8081", help="the router's admin URL")
    parser.add_argument("--model", help="default: the first worker's")
    args = parser.parse_args()

    worker_key = os.environ.get("WORKER_KEY")
    headers = {"Authorization": f"Bearer {worker_key}"} if worker_key else {}
    async with (
        AsyncClient(args.admin, token=os.environ.get("KVROUTER_TOKEN")) as router,
        httpx.AsyncClient(headers=headers, timeout=60) as workers,
    ):
        try:
            fleet = await router.workers()
        except httpx.ConnectError:
            raise SystemExit(f"no router answers at {args.admin}; start kvrouter demo") from None
        if not fleet:
            raise SystemExit("the router has no workers")
        model = args.model or fleet[0].model
        await asyncio.gather(*(converse(router, workers, model, topic) for topic in TOPICS))


if __name__ == "__main__":
    asyncio.run(main())
