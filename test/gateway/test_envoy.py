"""The official OpenAI client, through real Envoy and the picker, to real vLLM."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from servers import MODEL, free_address, http, wait_for
from traffic import chat, completion, next_turn, prose, send, wait_for_overlap


def is_idle(gateway):
    return all(w["active_requests"] == 0 for w in gateway.router.workers().values())


@pytest.mark.parametrize("flags", [(), ("--ext-proc-self-signed",)], ids=["plain", "tls"])
def test_streams_stay_with_their_cache_and_are_predicted_exactly(start_gateway, flags):
    gateway = start_gateway(flags)
    outcomes = []
    for number, (worker, salt) in enumerate([("a", None), ("b", None), ("a", "x"), ("b", "y")]):
        request = chat(f"gateway {flags} {number}", salt=salt)
        for turn in range(3):
            outcome = send(gateway, request, stream=turn != 1, pin=None if turn else worker)
            assert outcome.agrees and outcome.worker == worker, outcome
            assert (outcome.cached_tokens > 0) == (turn > 0), outcome
            assert outcome.completion_tokens == request["max_tokens"] and outcome.text
            outcomes.append(outcome)
            request = next_turn(request, outcome.text, f"And then, {turn}?")
            wait_for_overlap(gateway, request, outcome.held_tokens)
    print(len(outcomes), "requests reused", sum(o.cached_tokens for o in outcomes), "tokens")
    assert gateway.router.problems() == [] and is_idle(gateway)


def test_a_stream_has_only_what_its_client_asked_for(start_gateway):
    gateway = start_gateway()
    create = gateway.openai.chat.completions.with_raw_response.create
    response = create(**chat("no usage"), stream=True, extra_body={"user": "x" * 3_000_000})
    chunks = list(response.parse())
    assert chunks[-1].choices[0].finish_reason == "length"
    assert not any(chunk.usage for chunk in chunks)
    explained = gateway.router.admin("/v1/router/requests/" + response.headers["x-request-id"])
    assert [attempt["outcome"] for attempt in explained["attempt_details"]] == ["served"]


def test_tenants_need_their_keys_and_do_not_share_a_cache(start_gateway, tmp_path):
    lines = ["version: 1", "tenants:"]
    for name in ("one", "two"):
        digest = hashlib.sha256(name.encode()).hexdigest()
        lines.append(f'  - {{name: {name}, keys: ["sha256:{digest}"], permissions: [pin]}}')
    (tmp_path / "tenants.yaml").write_text("\n".join(lines))
    gateway = start_gateway(("--tenants", str(tmp_path / "tenants.yaml")))

    def cached(key):
        create = gateway.openai.with_options(api_key=key).chat.completions.create
        answer = create(**chat("tenants"), extra_headers={"x-kvrouter-worker": "a"})
        return answer.usage.prompt_tokens_details.cached_tokens

    with pytest.raises(openai.AuthenticationError):
        cached("nobody")
    assert [cached(key) > 0 for key in ("one", "two", "one")] == [False, False, True]


def test_the_router_answers_for_itself_and_keeps_admin_routes_closed(start_gateway):
    gateway = start_gateway()
    assert [(m.id, m.owned_by) for m in gateway.openai.models.list()] == [(MODEL, "kvrouter")]
    for path in ("/reset_prefix_cache", "/v1/load_lora_adapter", "/invocations"):
        assert http.post(gateway.url + path, json={}).json()["error"]["code"] == "unknown_route"
    with pytest.raises(openai.BadRequestError, match="maximum context length|max_model_len"):
        gateway.openai.completions.create(**completion(prose("too long", 5000)))


def test_a_subset_overrules_the_cache(start_gateway, engines):
    gateway = start_gateway(subset=[engines["b"].address])
    request = chat("subset")
    assert send(gateway.router, request, pin="a").worker == "a"
    outcome = send(gateway, request, stream=True)
    assert outcome.worker == "b" and outcome.agrees and outcome.cached_tokens == 0


def test_the_prediction_follows_a_request_that_envoy_sends_elsewhere(start_gateway, engines):
    gateway = start_gateway(pool=[engines["b"].address])
    request = chat("diverted")
    assert send(gateway.router, request, pin="a").worker == "a"
    outcome = send(gateway, request, stream=True)
    assert outcome.worker == "b" and outcome.agrees and outcome.cached_tokens == 0
    assert "did not use the worker" in gateway.log.read_text()


@contextmanager
def failing_server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            while self.rfile.readline() != b"0\r\n":  # the end of a chunked body
                pass
            self.rfile.readline()
            self.send_error(500)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_stream_takes_the_place_of_a_servers_error(start_gateway):
    with failing_server() as address:
        outcome = send(start_gateway(pool=[address]), chat("retried"), stream=True)
    assert outcome.agrees and outcome.completion_tokens == 24


def test_a_request_is_served_though_envoy_cannot_connect(start_gateway):
    outcome = send(start_gateway(pool=[free_address()]), chat("no connection"), stream=True)
    assert outcome.agrees and outcome.completion_tokens == 24


@pytest.mark.parametrize("position", [0, 1], ids=["before the picker", "after it"])
def test_the_refusal_of_another_filter_stands(start_gateway, position):
    gateway = start_gateway(refuse_at=position)
    reply = http.post(gateway.url + "/v1/chat/completions", json=chat("refused"))
    assert (reply.status_code, reply.text) == (429, "fault filter abort")
    wait_for("nothing to be booked", lambda: is_idle(gateway))


def test_a_hang_up_ends_the_engines_request(start_gateway, engines):
    gateway = start_gateway()
    request = chat("hang up") | {"max_tokens": 3000}
    with gateway.openai.chat.completions.create(**request, stream=True) as stream:
        next(stream)
        request_id = stream.response.headers["x-request-id"]
    wait_for("nothing to be booked", lambda: is_idle(gateway))
    for engine in engines.values():
        wait_for("an idle engine", lambda e=engine: e.metric("vllm:num_requests_running") == 0)
    explained = gateway.router.admin("/v1/router/requests/" + request_id)
    assert [attempt["outcome"] for attempt in explained["attempt_details"]] == ["abandoned"]
