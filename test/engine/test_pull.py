"""Pulls through vLLM's real peer tier. The tests that kill a server come last."""

import pytest

from adapters import write_adapter
from connectors import PEER_TIER, running
from interrupting import Stream, long_chat, wait_for_open
from servers import BLOCK_SIZE, MODEL, wait_for
from traffic import chat, next_turn, reusable, send

# Every chat starts with this much of the template, which a puller may have computed itself.
SHARED = BLOCK_SIZE


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    with running(tmp_path_factory.mktemp("peers"), PEER_TIER, "a", "b", "c") as started:
        yield started


@pytest.fixture
def link(start_router):
    """Start a router, and wait until its first server has served each of the others."""

    def start(source, *pullers):
        router = start_router([f"{e.spec()},peer={e.peer_address}" for e in (source, *pullers)])
        seeds = (f"{router.url} {n}" for n in range(100))
        for puller in pullers:

            def pulls(puller=puller):
                request = long_chat(next(seeds))
                warm(router, source, request)
                return send(router, request, pin=puller.name).cached_tokens > SHARED

            wait_for(f"a link to {puller.name}", pulls, 120)
        return router

    return start


def warm(router, engine, request):
    """Have a server compute a prompt, and wait until the router knows of the host's copy."""
    outcome = send(router, request, pin=engine.name)
    # Copies are announced in order, and no later than the step after they are made.
    marker = chat(f"{router.url} after {request}")
    send(router, marker, pin=engine.name)
    wait_for("the events", lambda: router.query(marker)["cached_tokens"] > 0)
    return outcome


def drain(router, *engines, how="drain"):
    for engine in engines:
        router.admin(f"/v1/router/workers/{engine.name}/{how}", {})


def test_a_prefix_moves_within_its_salt_and_adapter_and_no_further(peers, link, tmp_path):
    a, b, _ = peers
    router = link(a, b)
    source = {"uri": write_adapter(tmp_path, seed=40).as_uri()}
    router.admin("/v1/loras", {"lora_name": "pulled", "source": source})
    # One text throughout, so that only its scope keeps each from the others.
    for model, salt in ((MODEL, None), (MODEL, "tenant-a"), ("pulled", None), ("pulled", "tenant-a")):
        request = long_chat("scopes") | {"model": model} | ({"cache_salt": salt} if salt else {})
        computed = warm(router, a, request)
        stranger = send(router, request | {"cache_salt": f"not {salt}"}, pin="b")
        assert (stranger.cached_tokens, b.reused_from(a)) == (0, 0)
        pulled = send(router, request, pin="b")
        assert pulled.agrees and pulled.text == computed.text, pulled
        assert b.reused_from(a) + SHARED >= pulled.cached_tokens == reusable(pulled.prompt_tokens)
    assert router.problems() == []


def test_the_engine_says_that_it_has_the_tier(peers, start_router):
    a = peers[0]
    router = start_router([a.spec()])  # alone, so that nothing is sent to the default port
    send(router, chat("first step"))
    wait_for("its address", lambda: router.workers()["a"]["peer_address"] == "127.0.0.1:5710")


def test_a_draining_server_hands_over_its_conversations_and_streams(peers, link):
    a, b, _ = peers
    router = link(a, b)
    first_turn, streamed = long_chat("handed over"), long_chat("moved", 1500)
    answered = warm(router, a, first_turn)
    prompt_tokens = warm(router, a, streamed | {"max_tokens": 1}).prompt_tokens
    drain(router, a)
    second = send(router, next_turn(first_turn, answered.text, "And then?"))
    assert second.worker == "b" and second.agrees, second
    assert b.reused_from(a) + SHARED >= second.cached_tokens >= reusable(answered.prompt_tokens)

    # This comes last: a stream teaches the router that here, computing is faster than any link.
    drain(router, a, how="undrain")
    drain(router, b)
    stream = Stream(router, streamed)
    stream.wait_for_output()
    drain(router, b, how="undrain")
    drain(router, a, how="drain?move=true")
    left, resumed = stream.finish()
    assert (left["outcome"], resumed["pull"]["outcome"]) == ("moved", "delivered")
    assert b.reused_from(a) + SHARED >= reusable(prompt_tokens)
    assert router.problems() == []


def pull_at_each_stage(router, source, puller, others, victim):
    """Kill a server while one request decodes after its pull, and one waits for its source."""
    requests = [long_chat(f"{victim.name} dies {n}", size) for n, size in enumerate((1500, 8, 8))]
    for request in requests:
        warm(router, source, request | {"max_tokens": 1})
    drain(router, source, *others)
    decoding = Stream(router, requests[0])
    decoding.wait_for_output()
    assert puller.reused_from(source) > SHARED
    with source.frozen():
        asking = Stream(router, requests[1])
        wait_for_open(router, puller, 2)
        drain(router, *others, how="undrain")
        victim.kill()
    streams = (decoding, asking, Stream(router, requests[2]))
    return [stream.finish() for stream in streams]


def test_a_puller_that_is_killed_leaves_its_requests_to_another(peers, link):
    a, b, c = peers
    router = link(a, b, c)
    for attempts in pull_at_each_stage(router, a, c, [b], victim=c):
        assert attempts[-1]["worker_id"] == "b"
    assert b.reused_from(a) > SHARED
    assert router.workers()["a"]["problems"] == router.workers()["b"]["problems"] == []


def test_a_source_that_is_killed_costs_only_the_recompute(peers, link):
    a, b, _ = peers
    router = link(a, b)
    pull_at_each_stage(router, a, b, [], victim=a)
    assert not any(admission["wrong"] for admission in b.admissions())
    survivor = router.workers()["b"]
    assert (survivor["healthy"], survivor["mode"], survivor["problems"]) == (True, "exact", [])
