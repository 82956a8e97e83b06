"""The router's tokens and predictions against what the engine reports."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from servers import BLOCK_SIZE, CACHE_BLOCKS, MAX_MODEL_LEN, MODEL, wait_for
from traffic import (
    chat,
    completion,
    next_turn,
    prose,
    reusable,
    send,
    send_directly,
    token_ids,
    wait_for_overlap,
)


def test_every_turn_is_predicted_exactly_and_follows_its_cache(router):
    # Each text is used under three salts, so a salt that leaked would show as a warm first turn.
    scopes = itertools.product(range(4), (None, "tenant-a", "tenant-b"))
    requests = [chat(f"topic {topic}", salt=salt) for topic, salt in scopes]
    previous = [None] * len(requests)
    # A new order in each turn, or round-robin would keep every chat on its worker too.
    chats = range(len(requests))
    order = [(turn, i) for turn in range(5) for i in random.Random(turn).sample(chats, len(chats))]
    for turn, i in order:
        if previous[i]:
            wait_for_overlap(router, requests[i], previous[i].held_tokens)
        # On odd turns the answer runs to its end-of-sequence token.
        request = requests[i] | {"max_tokens": 100 if turn % 2 else 20 + i}
        # Left alone, every chat might start on the worker that is emptier or faster just now.
        pin = None if previous[i] else "ab"[i // 2 % 2]
        outcome = send(router, request, stream=(turn + i) % 2 == 0, pin=pin)

        assert outcome.agrees, (turn, i, outcome)
        assert outcome.text.startswith("The river runs past the old mill")
        if previous[i]:
            assert outcome.worker == previous[i].worker
            assert outcome.cached_tokens == previous[i].held_tokens
        else:
            assert outcome.cached_tokens == 0
        previous[i] = outcome
        requests[i] = next_turn(request, outcome.text, prose(f"question {turn}", 5 + i))

    assert {outcome.worker for outcome in previous} == {"a", "b"}
    assert router.problems() == []


@pytest.mark.parametrize("length", [15, 16, 17, 32, 33, 1000])
def test_a_repeated_prompt_hits_whole_blocks_short_of_its_last_token(router, length):
    request = completion(token_ids(f"length {length}", length))
    first = send(router, request)
    wait_for_overlap(router, request, reusable(length))
    second = send(router, request, stream=True)
    assert first.agrees and second.agrees, (first, second)
    assert (first.cached_tokens, second.cached_tokens) == (0, reusable(length))


def test_a_text_prompt_hits_up_to_where_it_diverges(router):
    shared = prose("diverging", 60)
    first = send(router, completion(shared + prose("one ending", 40)))
    wait_for_overlap(
        router, completion(shared + prose("one ending", 40)), reusable(first.prompt_tokens)
    )
    second = send(router, completion(shared + prose("another ending", 40)))
    assert second.agrees, second
    assert second.worker == first.worker
    assert 0 < second.cached_tokens < reusable(first.prompt_tokens)


@pytest.mark.parametrize("salt", [None, "tenant-a"])
@pytest.mark.parametrize("name", ["a", "b"])
def test_a_cache_warmed_behind_the_routers_back_is_found(engines, router, name, salt):
    request = chat(f"behind {name} {salt}", salt=salt)
    length = send_directly(engines[name], request)
    wait_for_overlap(router, request, reusable(length))
    assert router.query(request | {"cache_salt": "someone-else"})["cached_tokens"] == 0
    outcome = send(router, request)
    assert outcome.agrees, outcome
    assert (outcome.worker, outcome.cached_tokens) == (name, reusable(length))


def test_a_cache_warmed_before_the_router_started_is_replayed(engines, start_router):
    request = chat("before the router", salt="tenant-a")
    length = send_directly(engines["b"], request)
    router = start_router([engine.spec() for engine in engines.values()])
    wait_for_overlap(router, request, reusable(length))
    outcome = send(router, request)
    assert outcome.agrees, outcome
    assert (outcome.worker, outcome.cached_tokens) == ("b", reusable(length))


def test_a_url_is_enough_to_name_a_worker(engines, start_router):
    router = start_router([engine.url for engine in engines.values()])
    assert [model.id for model in router.openai.models.list() if model.id == MODEL] == [MODEL]
    for engine in engines.values():
        request = chat(f"url alone {engine.name}")
        length = send_directly(engine, request)
        wait_for_overlap(router, request, reusable(length))
        outcome = send(router, request)
        assert outcome.agrees, outcome
        assert (outcome.worker, outcome.cached_tokens) == (engine.address, reusable(length))


def test_the_salt_in_nvext_reaches_the_engine(engines, router):
    request = chat("nvext salt")
    length = send_directly(engines["a"], request | {"cache_salt": "inner"})
    wait_for_overlap(router, request | {"cache_salt": "inner"}, reusable(length))
    outcome = send(router, request | {"cache_salt": "outer", "nvext": {"cache_salt": "inner"}})
    assert outcome.agrees, outcome
    assert (outcome.worker, outcome.cached_tokens) == ("a", reusable(length))


def test_a_half_evicted_prompt_is_predicted_exactly(engines, router):
    engine, blocks, evicted = engines["a"], 20, 5
    engine.clear_cache()
    request = completion(token_ids("evicted", blocks * BLOCK_SIZE + 1))
    send_directly(engine, request)
    wait_for_overlap(router, request, blocks * BLOCK_SIZE)

    # vLLM reserves one block. It fills the empty ones, then evicts the oldest prompt's tail.
    to_fill = CACHE_BLOCKS - 1 - blocks + evicted
    while to_fill:
        size = min(to_fill, MAX_MODEL_LEN // BLOCK_SIZE - 1)
        send_directly(engine, completion(token_ids(f"filler {to_fill}", size * BLOCK_SIZE)))
        to_fill -= size

    wait_for_overlap(router, request, (blocks - evicted) * BLOCK_SIZE)
    outcome = send(router, request)
    assert outcome.agrees, outcome
    assert outcome.cached_tokens == (blocks - evicted) * BLOCK_SIZE


def test_a_cleared_cache_is_forgotten(engines, router):
    request = chat("cleared")
    wait_for_overlap(router, request, reusable(send_directly(engines["b"], request)))
    engines["b"].clear_cache()
    send_directly(engines["b"], completion("vLLM announces the reset with its next step"))
    wait_for_overlap(router, request, 0)
    outcome = send(router, request, pin="b")
    assert outcome.agrees, outcome
    assert outcome.cached_tokens == 0


def test_concurrent_chats_under_eviction_raise_no_problem(router):
    def converse(i):
        request = next_turn(chat(f"concurrent {i}"), "Yes.", prose(f"long {i}", 400))
        for turn in range(3):
            outcome = send(router, request, stream=i % 2 == 0)
            assert outcome.predicted_prompt_tokens == outcome.prompt_tokens
            request = next_turn(request, outcome.text, f"And then, {turn}?")
        return outcome.prompt_tokens

    with ThreadPoolExecutor(8) as pool:
        stored = sum(pool.map(converse, range(40)))
    assert stored > 2 * CACHE_BLOCKS * BLOCK_SIZE
    wait_for("no load", lambda: not any(w["active_requests"] for w in router.workers().values()))
    assert router.problems() == []
    assert {worker["mode"] for worker in router.workers().values()} == {"exact"}


def test_batches_raise_no_problem(router):
    # vLLM sums prompt_tokens over a batch, but reports the cached_tokens of one prompt.
    for i in range(40):
        prompts = [token_ids("batch", 200), token_ids(f"batch {i}", 40)]
        reply = router.openai.completions.create(model=MODEL, prompt=prompts, max_tokens=1)
        assert (len(reply.choices), reply.usage.prompt_tokens) == (2, 240)
    assert router.problems() == []
    assert {worker["mode"] for worker in router.workers().values()} == {"exact"}


def test_requests_that_skip_the_cache_raise_no_problem(router):
    # To score a prompt, vLLM computes all of it again.
    request = completion(token_ids("scored", 200), prompt_logprobs=0)
    for _ in range(40):
        assert send(router, request, pin="a").cached_tokens == 0
    assert router.problems() == []
    assert {worker["mode"] for worker in router.workers().values()} == {"exact"}


def test_a_wrong_template_is_named_and_the_engine_renders_instead(engines, start_router):
    template = Path(__file__).with_name("templates") / "strings.jinja"
    router = start_router([engines["a"].spec()], flags=["--chat-template", str(template)])
    for i in range(30):
        outcome = send(router, chat(f"wrong template {i}"))
        if router.problems():
            break
    assert outcome.predicted_prompt_tokens != outcome.prompt_tokens
    assert "tokens_differ" in str(router.problems())

    request = chat("rendered by the engine")
    wait_for_overlap(router, request, reusable(send_directly(engines["a"], request)))
    outcome = send(router, request)
    assert outcome.agrees, outcome


def test_a_stream_carries_no_usage_unless_the_client_asks(router):
    chunks = list(router.openai.chat.completions.create(**chat("no usage"), stream=True))
    assert all(chunk.usage is None and len(chunk.choices) == 1 for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == "length"


def test_a_hang_up_stops_the_engine(engines, router):
    engine = engines["a"]
    before = engine.metric("vllm:generation_tokens_total")
    with router.openai.completions.create(
        **completion("Go on for ever", max_tokens=4000, stream=True),
        extra_body={"ignore_eos": True},
        extra_headers={"x-kvrouter-worker": "a"},
    ) as stream:
        next(stream)
        wait_for("the engine to run", lambda: engine.metric("vllm:num_requests_running") == 1)
    wait_for("the release", lambda: router.workers()["a"]["active_requests"] == 0)
    engine.clear_cache()  # succeeds only once no request holds blocks
    assert engine.metric("vllm:generation_tokens_total") - before < 4000


def test_the_engines_refusal_reaches_the_client(router):
    with pytest.raises(openai.BadRequestError, match="temperature"):
        router.openai.chat.completions.create(**chat("refused"), temperature=-1)
    wait_for("no load", lambda: not any(w["active_requests"] for w in router.workers().values()))
    wait_for_overlap(router, chat("refused"), 0)
