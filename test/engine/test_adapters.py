"""LoRA adapters, loaded by the router or found on the engine."""

import itertools

import openai
import pytest

from adapters import write_adapter
from servers import MODEL, http, wait_for
from traffic import chat, reusable, send, send_directly, wait_for_overlap


def register(router, name, folder):
    router.admin("/v1/loras", {"lora_name": name, "source": {"uri": folder.as_uri()}})


def assert_cold_then_warm(router, request, pin=None):
    cold = send(router, request, pin=pin)
    wait_for_overlap(router, request, reusable(cold.prompt_tokens))
    warm = send(router, request, stream=True)
    assert cold.agrees and warm.agrees, (cold, warm)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, reusable(cold.prompt_tokens))
    assert warm.worker == cold.worker
    assert cold.model == warm.model == request["model"]


def test_base_adapters_and_salts_each_have_their_own_cache(router, tmp_path):
    for seed, name in enumerate(("legal", "medical")):
        register(router, name, write_adapter(tmp_path / name, seed))
    assert {MODEL, "legal", "medical"} <= {model.id for model in router.openai.models.list()}
    # One text on one worker: only the scope keeps these apart. One salt equals an adapter's name.
    for model, salt in itertools.product((MODEL, "legal", "medical"), (None, "tenant-a", "legal")):
        assert_cold_then_warm(router, chat("scopes", model, salt), pin="a")


def test_new_weights_under_the_same_name_start_cold(router, tmp_path):
    request = chat("versions", "support")
    register(router, "support", write_adapter(tmp_path, seed=10))
    assert_cold_then_warm(router, request, pin="b")
    register(router, "support", write_adapter(tmp_path, seed=11))
    assert_cold_then_warm(router, request, pin="b")


def test_a_removed_adapter_is_not_answered_by_the_base_model(router, tmp_path):
    request = chat("removed", "short-lived")
    register(router, "short-lived", write_adapter(tmp_path, seed=20))
    assert_cold_then_warm(router, request)
    http.delete(f"{router.admin_url}/v1/loras/short-lived").raise_for_status()
    with pytest.raises(openai.NotFoundError):
        router.openai.chat.completions.create(**request)


def test_an_adapter_that_the_engine_refuses_gives_the_engines_reason(router, tmp_path):
    # The cause may come at registration or on first use.
    with pytest.raises((RuntimeError, openai.APIStatusError), match="max_lora_rank"):
        register(router, "wide", write_adapter(tmp_path, seed=30, rank=64))
        router.openai.chat.completions.create(**chat("too wide", "wide"))
    assert all(worker["healthy"] for worker in router.workers().values())


def test_an_adapter_that_the_engine_already_serves_is_routed_by_its_cache(
    engines, router, tmp_path
):
    engine = engines["b"]
    load = {"lora_name": "resident", "lora_path": str(write_adapter(tmp_path, seed=40))}
    http.post(f"{engine.url}/v1/load_lora_adapter", json=load).raise_for_status()
    request = chat("resident", "resident", "tenant-a")
    length = send_directly(engine, request)

    wait_for("the adapter", lambda: "resident" in {m.id for m in router.openai.models.list()})
    wait_for_overlap(router, request, reusable(length))
    assert router.query(request | {"model": MODEL})["cached_tokens"] == 0
    outcome = send(router, request)
    assert outcome.agrees, outcome
    assert (outcome.worker, outcome.cached_tokens) == ("b", reusable(length))


def test_a_restarted_engine_starts_cold_and_gets_its_adapter_back(engines, start_router, tmp_path):
    # Named by its URL alone, because it comes back with its events on other ports.
    engine = engines["b"]
    router = start_router([engine.url])
    register(router, "durable", write_adapter(tmp_path, seed=50))
    requests = [chat("restart"), chat("restart", "durable")]
    for request in requests:
        assert_cold_then_warm(router, request)

    engine.stop()
    engine.start()
    engine.wait_until_ready()
    router.wait_for_mode("exact", 1)
    for request in requests:
        assert_cold_then_warm(router, request)
