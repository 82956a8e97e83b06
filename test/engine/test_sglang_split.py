"""Splits on real SGLang, whose KV moves through NIXL over TCP. The last test kills a server."""

import subprocess
from contextlib import ExitStack

import pytest

from adapters import write_adapter
from interrupting import Stream, long_chat
from servers import KVROUTER, MODEL, free_address, http, wait_for
from sglang_server import ADMIN_KEY, SGLang
from traffic import completion, prose


class Leg(SGLang):
    def start(self):
        self._command = [word for word in self._command if word != "--enable-response-store"]
        self._env |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
        super().start()


@pytest.fixture(scope="module")
def legs(tmp_path_factory):
    both = (
        *("--disaggregation-transfer-backend", "nixl"),
        *("--disaggregation-decode-retraction-backup", "cpu_tensor"),  # the default needs CUDA
        *("--disaggregation-bootstrap-port", free_address().split(":")[1]),
    )
    folder, started = tmp_path_factory.mktemp("sglang"), {}
    with ExitStack() as running:
        for mode in ("prefill", "decode"):
            started[mode] = Leg(mode, folder, ("--disaggregation-mode", mode, *both))
            running.callback(started[mode].stop)
        for server in started.values():
            server.wait_until_ready()
        yield started


@pytest.fixture
def key_flags(tmp_path):
    (tmp_path / "key").write_text(ADMIN_KEY)
    return ["--worker-key-file", str(tmp_path / "key")]


@pytest.fixture
def router(legs, start_router, key_flags):
    router = start_router([server.spec() for server in legs.values()], mode=None, flags=key_flags)
    wait_for("both", lambda: [w["healthy"] for w in router.workers().values()] == [True, True])
    return router


def test_the_decode_server_continues_from_the_prefill_servers_kv(router, tmp_path):
    source = {"uri": write_adapter(tmp_path / "split", seed=60).as_uri()}
    router.admin("/v1/loras", {"lora_name": "split", "source": source})
    assert {name: w["role"] for name, w in router.workers().items()} == {
        "prefill": "prefill",
        "decode": "decode",
    }

    def generate(prompt, **fields):
        body = completion(prompt, temperature=0, logprobs=1, ignore_eos=True, **fields)
        reply = http.post(f"{router.url}/v1/completions", json=body)
        assert reply.is_success and reply.headers["x-kvrouter-worker"] == "decode", reply.text
        return reply.json()["choices"][0]["logprobs"]

    for model, salt in ((MODEL, None), (MODEL, "tenant-a"), ("split", "tenant-a")):
        prompt = prose(f"{model} {salt}", 40) + " and then the"
        scope = {"model": model} | ({"cache_salt": salt} if salt else {})
        # A second token comes from the KV that moved, and a first from the prefill server's own.
        two = generate(prompt, max_tokens=2, **scope)
        one = generate(prompt + two["tokens"][0], **scope)
        assert one["token_logprobs"][0] == pytest.approx(two["token_logprobs"][1], abs=1e-3)
    Stream(router, long_chat("streamed")).finish()
    assert router.problems() == []


def test_doctor_tests_a_real_transfer(legs, key_flags):
    workers = [word for server in legs.values() for word in ("--worker", server.url)]
    command = [KVROUTER, "doctor", *workers, *key_flags]
    report = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert report.returncode == 0 and "transfer" in report.stdout, report.stdout + report.stderr


def test_a_request_fails_at_once_when_the_only_prefill_server_is_dead(legs, router):
    legs["prefill"].kill()
    # The decode server alone would wait 300 s for it, and this client gives up after 60.
    reply = http.post(f"{router.url}/v1/completions", json=completion("Too late"))
    assert reply.status_code in (502, 503), reply.text
