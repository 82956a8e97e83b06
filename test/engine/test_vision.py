"""Prompts with images, on real vLLM."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mixed import Mix
from servers import MODEL, doctor, http
from shapes import parts, say
from traffic import next_turn, prose, reusable, send, send_directly, wait_for_overlap
from vision import SHAPES, image, png, start_vision_engine


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    engine = start_vision_engine(tmp_path_factory.mktemp("vision"))
    try:
        engine.wait_until_ready()
        yield engine
    finally:
        engine.stop()


@pytest.fixture
def router(engine, start_router):
    return start_router([engine.url])


def about(*content, **fields):
    return {"model": MODEL, "messages": [say("user", list(content))], "max_tokens": 8, **fields}


def renders(engine):
    """Count the calls that the router has made to learn of images."""
    lines = http.get(f"{engine.url}/metrics").text.splitlines()
    calls = [line for line in lines if line.startswith("http_requests_total") and "render" in line]
    return sum(float(line.split()[-1]) for line in calls)


def test_mixed_requests_are_predicted_exactly(router):
    def pick(chance):
        return image(f"mixed {chance.randrange(8)}", chance.choice(SHAPES))

    def words(chance):
        return parts(prose(str(chance.randrange(4)), 20))

    openers = [
        lambda chance: [pick(chance), *words(chance)],
        lambda chance: [*words(chance), pick(chance)],
        lambda chance: [pick(chance), pick(chance), *words(chance)],
        lambda chance: [pick(chance), *words(chance), pick(chance), *words(chance)],
    ]
    report = Mix(router, openers=openers).run()
    report.check()
    with_images = [sent for sent in report.sent if "image_url" in str(sent.request)]
    print(f"{len(with_images)} had images")
    assert sum(sent.outcome.cached_tokens > 200 for sent in with_images) > 20


def test_doctor_passes(engine):
    result = doctor(engine)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_engine_is_asked_only_once_about_an_image(engine, router, tmp_path):
    request = about(image(tmp_path), image(tmp_path, SHAPES[1]), *parts("What are these?"))
    outcome, before = send(router, request), renders(engine)
    for turn in range(3):
        request = next_turn(request, outcome.text, prose(f"turn {turn}", 20))
        outcome = send(router, request)
        assert outcome.agrees and outcome.cached_tokens > 400, outcome
    assert renders(engine) == before > 0


def test_events_tell_two_images_of_one_shape_apart(engine, router, tmp_path):
    cat, dog = (about(image(f"{tmp_path} {name}"), *parts("Who?")) for name in ("cat", "dog"))
    wait_for_overlap(router, cat, reusable(send_directly(engine, cat)))
    for request in (dog, cat | {"cache_salt": "another"}):
        outcome = send(router, request)
        assert outcome.agrees and outcome.cached_tokens == 0, outcome


def test_an_image_is_known_by_its_uuid_once_it_has_been_sent(router, tmp_path):
    whole = image(tmp_path) | {"uuid": tmp_path.parent.name}
    first = send(router, about(whole, *parts("Who?")))
    second = send(router, about(whole | {"image_url": None}, *parts("Who?")))
    assert first.agrees and second.agrees, (first, second)
    assert second.cached_tokens == reusable(first.prompt_tokens)


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
def test_images_on_the_other_routes(router, tmp_path, path):
    data = base64.b64encode(png(tmp_path)).decode()
    if path == "/v1/messages":
        part = {"type": "image", "source": {"type": "base64", "media_type": "image/png"}}
        part["source"]["data"] = data
        request = about(part, *parts("Who?"))
    else:
        url = f"data:image/png;base64,{data}"
        content = [{"type": "input_image", "image_url": url, "detail": "auto"}]
        request = {"model": MODEL, "input": [say("user", content)], "max_output_tokens": 8}
    counted = router.query(request)["prompt_tokens"]
    reply = http.post(router.url + path, json=request).raise_for_status().json()
    usage = reply["usage"]  # Anthropic's API counts what the cache read or took apart
    apart = usage.get("cache_read_input_tokens", 0) + usage.get("cache_creation_input_tokens", 0)
    assert counted == usage["input_tokens"] + apart
    wait_for_overlap(router, request, reusable(counted))


def test_a_url_whose_file_keeps_changing_raises_no_problem(router, tmp_path):
    showing = [0]

    class Camera(BaseHTTPRequestHandler):
        def log_message(self, *_args):
            pass

        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(png(f"{tmp_path} {showing[0]}", SHAPES[1]))

    with HTTPServer(("127.0.0.1", 0), Camera) as camera:
        threading.Thread(target=camera.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{camera.server_port}/latest.png"
        request = about({"type": "image_url", "image_url": {"url": url}}, *parts("Who?"))
        for showing[0] in range(16):
            send(router, request)
        send(router, request)
        settled = send(router, request)
        camera.shutdown()
    assert settled.agrees and settled.cached_tokens > 0, settled
    assert router.problems() == []
