"""A canary's whole life, under load."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from adapters import write_adapter
from servers import wait_for
from traffic import chat, next_turn, prose, send

NAME = "rolled-out"
CLIENTS = 6


def test_a_canary_is_aborted_and_another_promoted_under_load(engines, start_router, tmp_path):
    resolved = tmp_path / "resolved"
    write_adapter(resolved / NAME, seed=60)
    flags = ("--lora-resolver", str(resolved), "--lora-refresh", "200ms")
    router = start_router([engine.spec() for engine in engines.values()], flags=flags)
    for worker in engines:  # each gets its copy before the source is overwritten
        pin = {"x-kvrouter-worker": worker}
        router.openai.chat.completions.create(**chat("copy", NAME), extra_headers=pin)
    served, stop = [], threading.Event()

    def converse(client):
        for number in itertools.count():
            request = chat("one system prompt", NAME) | {"max_tokens": 8}
            request["messages"][1]["content"] = prose(f"{client} {number}", 8)
            for turn in range(3):
                if stop.is_set():
                    return
                outcome = send(router, request, stream=turn != 1)
                assert (outcome.model, outcome.completion_tokens) == (NAME, 8), outcome
                served.append(outcome)
                request = next_turn(request, outcome.text, "And then?")

    def adapter():
        for client in clients:
            if client.done():
                client.result()
        return next(iter(router.admin("/v1/loras")["loras"]), None)

    def serve_more():
        goal = len(served) + 30
        wait_for("more answers", lambda: adapter() and len(served) >= goal, 300)

    def start_canary(seed, rank=4):
        uri = write_adapter(tmp_path / str(seed), seed, rank).as_uri()
        body = {"lora_name": NAME, "source": {"uri": uri}, "canary_percent": 50}
        return router.admin("/v1/loras", body)["lora"]["canary"]["version"]

    def both_sides_serve():
        canary = adapter()["canary"]
        sides = (canary["current_totals"], canary["canary_totals"])
        assert [side["errors"] for side in sides] == [0, 0]
        return all(side["requests"] >= 30 and side["first_tokens"] for side in sides)

    def versions_in_use():
        return {router.query(chat(str(i), NAME))["engine_model"] for i in range(30)}

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(converse, client) for client in range(CLIENTS)]
        try:
            serve_more()
            first = adapter()

            # Neither way in lets through a rank that the engines refuse.
            write_adapter(tmp_path / "wide", seed=61, rank=64)
            for file in (tmp_path / "wide").iterdir():
                file.replace(resolved / NAME / file.name)
            wait_for("the refusal", lambda: "max_lora_rank" in str(adapter()["problem"]), 120)
            with pytest.raises(RuntimeError, match="max_lora_rank"):
                start_canary(seed=62, rank=64)
            serve_more()
            assert versions_in_use() == {first["engine_name"]}

            for seed, verb in ((63, "abort"), (64, "promote")):
                canary = start_canary(seed)
                wait_for("both sides to serve", both_sides_serve, 300)
                assert versions_in_use() == {first["engine_name"], canary["engine_name"]}
                router.admin(f"/v1/loras/{NAME}/{verb}", {})
                serve_more()
                winner = canary if verb == "promote" else first
                assert versions_in_use() == {winner["engine_name"]}
        finally:
            stop.set()
    for client in clients:
        client.result()
    agreed = sum(outcome.agrees for outcome in served)
    print(f"{len(served)} requests, none failed; {agreed} reused exactly what was predicted")
