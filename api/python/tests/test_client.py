import asyncio
import json
import os
import re
import subprocess
import sys
import threading
import time
import uuid

import httpx
import pytest

from conftest import REPOSITORY, wait_for
from kvrouter import AsyncClient, Client, RouterError, _wire

WORKER_KEY = {"Authorization": "Bearer worker-key"}
# Seconds. A reservation survives a stall of three quarters of this, as on a busy machine.
TTL = 8


def new_chat(**fields):
    messages = [{"role": "user", "content": f"{uuid.uuid4()} is a long story. " * 20}]
    return {"model": "demo", "messages": messages, "max_tokens": 4, **fields}


def load(router):
    return {w.id: w.active_requests for w in router.workers() if w.active_requests}


def cached(router, request, **question):
    return {
        c.worker.id: c.cached_tokens for c in router.query(request=request, **question).candidates
    }


@pytest.mark.parametrize("worker", ["a", "b"])
def test_query_finds_the_worker_that_a_request_was_pinned_to(router, worker):
    request = new_chat()
    assert cached(router, request, tenant="acme") == {"a": 0, "b": 0}
    usage = router.send(request, worker=worker)["usage"]
    wait_for(lambda: cached(router, request, tenant="acme")[worker] > 0)

    choice = router.query(request=request, tenant="acme")
    assert (choice.worker.id, choice.prompt_tokens) == (worker, usage["prompt_tokens"])
    assert [c.cached_tokens for c in choice.candidates] == [choice.cached_tokens, 0]
    assert choice.worker.instance_id == {w.id: w.instance_id for w in router.workers()}[worker]
    again = router.send(request, worker=choice.worker)["usage"]
    assert again["prompt_tokens_details"]["cached_tokens"] == choice.cached_tokens
    assert cached(router, request, tenant="guest") == {"a": 0, "b": 0}
    assert choice.cache_salt not in repr(choice)


def test_best_worker_answers_as_dynamo_does(router):
    tokens = list(range(300, 400))
    router.send({"model": "demo", "prompt": tokens, "max_tokens": 1}, worker="b")
    holder = {w.id: w.instance_id for w in router.workers()}["b"]
    wait_for(lambda: router.best_worker(tokens, tenant="acme") == (holder, 0, 6))
    assert router.best_worker(tokens, tenant="guest")[2] == 0
    with pytest.raises(RouterError, match="no-such-adapter"):
        router.best_worker(tokens, lora_name="no-such-adapter")


def test_prompt_may_be_text_tokens_or_json(router):
    assert router.query(token_ids=range(1, 41), worker_ids=("b",)).worker.id == "b"
    assert router.query(token_ids=range(1, 41)).prompt_tokens == 40
    as_json = router.query(request=json.dumps({"model": "demo", "prompt": "Héllo there"}))
    assert router.query(prompt="Héllo there").prompt_tokens == as_json.prompt_tokens


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({}, "exactly one"),
        ({"prompt": "a", "token_ids": [1]}, "exactly one"),
        ({"prompt": "a", "salt": "s"}, "'salt'"),
        ({"prompt": "a", "worker_ids": "ab"}, "list of ids"),
        ({"prompt": "a", "worker_ids": []}, "is empty"),
    ],
)
def test_ambiguous_question_is_refused(router, question, message):
    with pytest.raises((TypeError, ValueError), match=message):
        router.query(**question)


def test_refusals_carry_the_routers_status_and_message(fleet):
    with Client(**fleet.settings | {"token": "read-token", "api_key": "guest-key"}) as client:
        assert len(client.workers()) == 2
        with pytest.raises(RouterError, match="^403: .*schedule"):
            client.query(prompt="a")
        with pytest.raises(RouterError, match="^403: .*pin"):
            client.send(new_chat(), worker="a")
        with pytest.raises(RouterError, match="^403: .*pin"), client.stream(new_chat(), worker="a"):
            pass
    with pytest.raises(RouterError, match="^404: .*absent"):
        fleet.client.query(prompt="a", model="absent")


def test_reservation_outlives_its_ttl_and_ends_with_its_block(router):
    with pytest.raises(KeyError), router.reserve(prompt="a", ttl_seconds=TTL) as reservation:
        time.sleep(TTL + 1.5)
        reservation.prefill_done()
        assert load(router) == {reservation.choice.worker.id: 1}
        assert not reservation.lost
        raise KeyError
    assert load(router) == {}
    wait_for(lambda: all(thread.name != "kvrouter-renew" for thread in threading.enumerate()))


def test_reservation_that_the_router_dropped_is_lost(router, fleet):
    with router.reserve(prompt="a", ttl_seconds=TTL) as reservation:
        url = f"{fleet.settings['admin_url']}/v1/router/reservations/{reservation.id}"
        httpx.delete(url, headers={"Authorization": "Bearer schedule-token"}).raise_for_status()
        wait_for(lambda: reservation.lost)


def test_unused_reservation_predicts_nothing(router):
    request = new_chat()
    with router.reserve(request=request) as reservation:
        reservation.release(unused=True)
    assert cached(router, request) == {"a": 0, "b": 0}


def test_direct_request_fills_the_tenants_cache(router):
    request = new_chat(cache_salt="mine", nvext={})
    with router.reserve(request=request, tenant="acme") as reservation:
        choice = reservation.choice
        url = choice.worker.url + "/v1/chat/completions"
        httpx.post(url, json=choice.engine_request(request), headers=WORKER_KEY).raise_for_status()
    usage = router.send(request, worker=choice.worker)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0


def test_stream_gives_chunks_and_leaving_it_ends_the_request(router):
    with router.stream(new_chat(), worker="a") as chunks:
        assert list(chunks)[-1]["choices"][0]["finish_reason"] == "length"
    with router.stream({"model": "demo", "prompt": "a", "max_tokens": 50000}, worker="b") as chunks:
        next(chunks)
        assert load(router)["b"] == 1
    wait_for(lambda: load(router) == {})


def test_stream_survives_any_cut_and_never_hides_a_failure():
    data = ': ping\r\n\r\ndata: {"text":"a\u2028é"}\r\n\r\ndata:[DONE]\n\n'.encode()
    for cut in range(len(data)):
        decoder = _wire.EventDecoder()
        assert [*decoder.feed(data[:cut]), *decoder.feed(data[cut:])] == [{"text": "a\u2028é"}]
        decoder.finish()
    with pytest.raises(RouterError, match="before it was complete"):
        _wire.EventDecoder().finish()
    with pytest.raises(RouterError, match="worker died"):
        list(_wire.EventDecoder().feed(b'data: {"error":{"message":"worker died"}}\n\n'))


def test_async_client_answers_as_the_blocking_one(router, fleet):
    async def scenario():
        async with AsyncClient(**fleet.settings) as client:
            request = new_chat()
            assert [w.id for w in await client.workers()] == ["a", "b"]
            assert (await client.send(request, worker="b"))["usage"]["completion_tokens"] == 4
            async with client.stream(request, worker="b") as chunks:
                assert [c async for c in chunks][-1]["choices"][0]["finish_reason"] == "length"
            choice = await client.query(request=request, tenant="acme")
            assert choice.cached_tokens == cached(router, request, tenant="acme")["b"] > 0
            with pytest.raises(RouterError, match="absent"):
                async with client.stream(request, worker="absent"):
                    pass

    asyncio.run(scenario())


def test_async_reservation_is_renewed_and_then_released_by_cancellation(router, fleet):
    async def hold(client):
        async with client.reserve(prompt="a", worker_ids=["b"], ttl_seconds=TTL) as reservation:
            await reservation.prefill_done()
            await asyncio.Event().wait()

    async def scenario():
        async with AsyncClient(**fleet.settings) as client:
            task = asyncio.create_task(hold(client))
            await asyncio.to_thread(wait_for, lambda: load(router) == {"b": 1})
            await asyncio.sleep(TTL + 1.5)
            assert load(router) == {"b": 1}
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert load(router) == {}

    asyncio.run(scenario())


def test_example_finds_each_conversation_in_a_cache(router, fleet):
    script = REPOSITORY / "examples" / "scheduler-python" / "scheduler.py"
    output = subprocess.check_output(
        [sys.executable, script, "--admin", fleet.settings["admin_url"]],
        env=os.environ | {"KVROUTER_TOKEN": "schedule-token", "WORKER_KEY": "worker-key"},
        text=True,
        timeout=60,
    )
    later_turns = re.findall(r"turn [23]: worker \w+ had (\d+) of (\d+)", output)
    assert len(later_turns) == 6
    assert all(int(had) > int(total) / 2 for had, total in later_turns), output
    assert load(router) == {}


def test_readme_example_runs(router, fleet, capsys):
    readme = (REPOSITORY / "api" / "python" / "README.md").read_text()
    example = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    example, replaced = re.subn(r"Client\(.*\) as", "Client(**settings) as", example)
    assert replaced == 1
    exec(example, {"settings": fleet.settings})
    assert "chat.completion" in capsys.readouterr().out
    assert load(router) == {}
