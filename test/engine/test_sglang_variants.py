"""Mixed requests and `kvrouter doctor` on SGLang with ranks, a host cache, images and older events."""

import pytest

from mixed import Mix
from servers import BLOCK_SIZE, MODEL, doctor, http, wait_for
from sglang_server import DUMMY, SGLang, write_vision_model
from shapes import chat as chat_of
from shapes import parts, say
from traffic import chat, completion, next_turn, prose, reusable, send
from vision import SHAPES, image

FLAGS = {
    "ranks": ("--dp-size", "2"),
    "old": ("--page-size", "1"),  # its larger pages need a GPU's kernels
    "host": (
        *("--enable-hierarchical-cache", "--max-total-tokens", "8192"),
        *("--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first"),
    ),
}


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    """One server at a time: pytest groups the tests of each variant."""
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    flags = [*DUMMY, *FLAGS.get(name, ())]
    if name == "vision":
        flags += ["--model-path", write_vision_model(folder), "--json-model-override-args", "{}"]
        flags += ["--mm-attention-backend", "sdpa"]
    server = SGLang(name, folder, flags, old=name == "old")
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.stop()


def on(*variants):
    return pytest.mark.parametrize("server", variants, indirect=True)


def total(server, metric, label):
    lines = http.get(f"{server.url}/metrics").text.splitlines()
    series = [line for line in lines if line.startswith(f"sglang:{metric}{{") and label in line]
    return sum(float(line.split()[-1]) for line in series)


@on("ranks", "host")
def test_mixed_requests_are_predicted_exactly(server, start_router, tmp_path):
    Mix(start_router([server.url]), seed=str(tmp_path)).run().check()
    if server.name == "ranks":
        assert all(total(server, "realtime_tokens_total", f'dp_rank="{r}"') > 0 for r in (0, 1))
    if server.name == "host":
        assert total(server, "cached_tokens_total", 'cache_source="host"') > 0


@on("ranks", "host", "vision")
def test_doctor_passes(server):
    result = doctor(server)
    assert result.returncode == 0, result.stdout + result.stderr


@on("old")
def test_older_events_are_exact_until_a_salt_that_they_hide(server, start_router, tmp_path):
    router = start_router([f"{server.spec()},events={server.events},replay={server.replay}"])
    Mix(router, salts=(None,), seed=str(tmp_path)).run().check()

    request = chat(str(tmp_path), salt="tenant-a")
    cold, warm = send(router, request), send(router, request)
    assert cold.agrees and warm.agrees and warm.cached_tokens > 0, (cold, warm)
    wait_for("the mode to drop", lambda: router.workers()["old"]["mode"] == "predicted")
    unsalted = send(router, chat(str(tmp_path)))
    assert unsalted.predicted_cached_tokens <= unsalted.cached_tokens < BLOCK_SIZE, unsalted


@on("vision")
def test_a_vision_models_text_is_tokenized_as_its_processor_does(server, start_router):
    router = start_router([server.url])
    text = "Steps:\n\n1. Wait  12 days"
    for request in (completion(text), chat_of(say("user", text), model=MODEL, max_tokens=1)):
        outcome = send(router, request)
        assert outcome.predicted_prompt_tokens == outcome.prompt_tokens, outcome


@on("vision")
def test_turns_after_an_image_are_predicted_to_hit_and_do(server, start_router, tmp_path):
    router = start_router([server.url])
    for picture in range(3):
        content = [image(f"{tmp_path} {picture}", SHAPES[1]), *parts("What is this?")]
        request = {"model": MODEL, "messages": [say("user", content)], "max_tokens": 2}
        last = send(router, request)
        assert last.predicted_cached_tokens == last.cached_tokens == 0, last
        for turn in range(4):
            request = next_turn(request, last.text, prose(f"turn {turn}", 20))
            before, last = last, send(router, request)
            assert last.cached_tokens >= reusable(before.prompt_tokens), (before, last)
            assert last.predicted_cached_tokens >= reusable(before.predicted_prompt_tokens), last
    assert router.problems() == []
