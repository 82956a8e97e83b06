"""Splits through vLLM's real NixlConnector. The tests that kill a server come last."""

import subprocess

import pytest

from adapters import write_adapter
from connectors import NIXL, running
from interrupting import Stream, long_chat, wait_for_open
from servers import KVROUTER, MODEL, http, wait_for
from traffic import completion, send, token_ids

ALWAYS = ("--split", "always")
ANSWER = "The river runs past the old mill and"


@pytest.fixture(scope="module")
def legs(tmp_path_factory):
    with running(tmp_path_factory.mktemp("legs"), NIXL, "p", "d", "e") as started:
        yield started


def specs(prefill, *decode):
    return [f"{prefill.spec()},role=prefill", *(f"{e.spec()},role=decode" for e in decode)]


def wait_until_freed(engine):
    wait_for("its blocks to be freed", lambda: engine.metric("vllm:kv_cache_usage_perc") == 0, 120)


def test_the_slots_show_kv_that_belongs_to_another_prompt(legs):
    p, d, _ = legs
    leg = completion(token_ids("one", 100), kv_transfer_params={"do_remote_decode": True})
    handed = http.post(f"{p.url}/v1/completions", json=leg).json()["kv_transfer_params"]
    other = completion(token_ids("another", 100), kv_transfer_params=handed)
    assert http.post(f"{d.url}/v1/completions", json=other).json()["choices"][0]["text"] != "The"
    assert d.admissions()[-1]["wrong"] == 99


def test_kv_moves_with_its_salt_and_adapter(legs, start_router, tmp_path):
    p, d, _ = legs
    router = start_router(specs(p, d), flags=ALWAYS)
    source = {"uri": write_adapter(tmp_path, seed=50).as_uri()}
    router.admin("/v1/loras", {"lora_name": "split", "source": source})
    moved = d.metric("vllm:nixl_bytes_transferred_sum")
    for model, salt in ((MODEL, None), (MODEL, "tenant-a"), ("split", None), ("split", "tenant-a")):
        request = long_chat("scopes") | {"model": model} | ({"cache_salt": salt} if salt else {})
        outcome = send(router, request, stream=salt is None)
        assert (outcome.worker, outcome.text, outcome.model) == ("d", ANSWER, model)
        assert outcome.cached_tokens == p.reused_from(p) == 0
        assert d.reused_from(p) == outcome.prompt_tokens - 1
    assert d.metric("vllm:nixl_bytes_transferred_sum") > moved
    wait_until_freed(p)
    assert router.problems() == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses", "messages"])
def test_every_route_is_split(legs, start_router, route, stream):
    p, d, _ = legs
    router = start_router(specs(p, d), flags=ALWAYS)
    request = long_chat(f"{route} {stream}")
    text = request["messages"][0]["content"]
    body = {
        "completions": completion(text, max_tokens=8, min_tokens=4),
        "responses": {"model": MODEL, "input": text, "max_output_tokens": 16},
    }.get(route, request)
    reply = http.post(f"{router.url}/v1/{route}", json=body | {"stream": stream})
    assert reply.is_success and "river" in reply.text, reply.text
    assert "remote_" not in reply.text
    assert d.reused_from(p) == d.admissions()[-1]["prompt_tokens"] - 1
    wait_until_freed(p)


def test_doctor_tests_a_real_transfer(legs):
    p, d, _ = legs
    before = len(d.admissions())
    command = [KVROUTER, "doctor", *(word for spec in specs(p, d) for word in ("--worker", spec))]
    report = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert report.returncode == 0, report.stdout + report.stderr
    assert any(str(p.number) in admission["reused"] for admission in d.admissions()[before:])


def split_at_each_stage(router, prefill, decode, victim, before_the_kill=lambda: None):
    """Kill a server while a request decodes, one is between its legs and one is in prefill."""
    seed = f"{victim.name} dies"
    decoding = Stream(router, long_chat(f"{seed} 1", 1500))
    decoding.wait_for_output()
    with decode.frozen():
        prefilled = prefill.metric("vllm:request_success_total")
        between = Stream(router, long_chat(f"{seed} 2"))
        wait_for("its prefill", lambda: prefill.metric("vllm:request_success_total") > prefilled)
        with prefill.frozen():
            prefilling = Stream(router, long_chat(f"{seed} 3"))
            wait_for_open(router, decode, 3)
            before_the_kill()
            victim.kill()
    streams = (decoding, between, prefilling, Stream(router, long_chat(f"{seed} 4")))
    return [stream.finish() for stream in streams]


def test_a_decode_server_that_is_killed_leaves_its_requests_to_another(legs, start_router):
    p, d, e = legs
    router = start_router(specs(p, d, e), flags=ALWAYS)
    before = len(d.admissions())
    router.admin("/v1/router/workers/d/drain", {})

    def undrain():
        router.admin("/v1/router/workers/d/undrain", {})

    for attempts in split_at_each_stage(router, p, e, victim=e, before_the_kill=undrain):
        assert attempts[-1]["worker_id"] == "d"
    assert not any(admission["wrong"] for admission in d.admissions()[before:])
    wait_until_freed(p)
    assert router.workers()["p"]["problems"] == router.workers()["d"]["problems"] == []


def test_a_prefill_server_that_is_killed_leaves_the_decode_server_to_serve_alone(legs, start_router):
    p, d, _ = legs
    router = start_router(specs(p, d), flags=ALWAYS)
    before = len(d.admissions())
    split_at_each_stage(router, p, d, victim=p)
    assert not any(admission["wrong"] for admission in d.admissions()[before:])
    wait_until_freed(d)
    assert router.workers()["d"]["healthy"]
