"""The official OpenAI and Anthropic clients work through the router, unchanged."""

import json
from datetime import datetime

import anthropic
import httpx
import openai
import pytest
from openai.types.responses import ResponseErrorEvent

MESSAGES = [{"role": "user", "content": "Tell me about the work of the day. " * 20}]


@pytest.fixture
def gpt(fleet):
    with openai.OpenAI(base_url=fleet.settings["http_url"], api_key="acme-key", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(fleet):
    base_url = fleet.settings["http_url"].removesuffix("/v1")
    with anthropic.Anthropic(base_url=base_url, api_key="acme-key", max_retries=0) as client:
        yield client


def test_chat_is_the_same_streamed_and_not(gpt):
    assert [model.id for model in gpt.models.list()] == ["demo"]
    whole = gpt.chat.completions.create(model="demo", messages=MESSAGES, max_tokens=5)
    chunks = list(gpt.chat.completions.create(model="demo", messages=MESSAGES, max_tokens=5, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert all(chunk.usage is None for chunk in chunks)


def test_batches_and_embeddings(gpt):
    assert len(gpt.completions.create(model="demo", prompt=["one", "two"], max_tokens=2).choices) == 2
    assert len(gpt.embeddings.create(model="demo", input=["one", "two", "three"]).data) == 3


def test_a_response_can_be_continued(gpt):
    previous = gpt.responses.create(model="demo", input="Hello.", store=True)
    for turn in range(4):
        with gpt.responses.stream(model="demo", input=f"Turn {turn}.", previous_response_id=previous.id) as stream:
            latest = stream.get_final_response()
        assert latest.usage.input_tokens > previous.usage.input_tokens
        previous = latest


def test_messages_are_the_same_streamed_and_not(claude):
    whole = claude.messages.create(model="demo", messages=MESSAGES, max_tokens=5)
    with claude.messages.stream(model="demo", messages=MESSAGES, max_tokens=5) as stream:
        assert stream.get_final_text() == whole.content[0].text
    assert claude.messages.count_tokens(model="demo", messages=MESSAGES).input_tokens > 100


def test_each_client_raises_its_own_errors(gpt, claude):
    with pytest.raises(openai.NotFoundError) as raised:
        gpt.chat.completions.create(model="other", messages=MESSAGES)
    assert raised.value.code == "model_not_found"
    with pytest.raises(anthropic.AuthenticationError) as raised:
        claude.with_options(api_key="wrong").messages.create(model="demo", messages=MESSAGES, max_tokens=1)
    assert raised.value.body["error"]["type"] == "authentication_error"


def test_anthropics_client_finds_the_request_id(claude):
    raw = claude.messages.with_raw_response.create(model="demo", messages=MESSAGES, max_tokens=1)
    assert raw.parse()._request_id == raw.headers["x-request-id"]
    with claude.messages.stream(model="demo", messages=MESSAGES, max_tokens=1) as stream:
        assert stream.request_id == stream.response.headers["x-request-id"]
    with pytest.raises(anthropic.NotFoundError) as raised:
        claude.models.retrieve("other")
    assert raised.value.request_id == raised.value.response.headers["x-request-id"]
    assert raised.value.body["error"]["type"] == "not_found_error"


def test_anthropics_client_lists_models(claude):
    page = claude.models.list()
    assert (page.has_more, page.first_id, page.last_id) == (False, "demo", "demo")
    for model in [*page, claude.models.retrieve("demo")]:
        assert (model.id, model.type, model.display_name) == ("demo", "model", "demo")
        assert isinstance(model.created_at, datetime)


def test_each_client_is_told_what_its_base_url_lacks(fleet, gpt, claude):
    with_version = fleet.settings["http_url"]
    with pytest.raises(anthropic.NotFoundError, match="should not end in /v1") as raised:
        claude.with_options(base_url=with_version).messages.create(model="demo", messages=MESSAGES, max_tokens=1)
    assert raised.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(openai.NotFoundError, match="should end in /v1"):
        gpt.with_options(base_url=with_version.removesuffix("/v1")).models.list()


def test_a_recording_is_transcribed_and_translated(gpt):
    request = {"model": "demo", "file": ("speech.wav", bytes(range(256)) * 250)}
    whole = gpt.audio.transcriptions.create(**request, timestamp_granularities=["word", "segment"])
    assert whole.usage.seconds == 2
    chunks = gpt.audio.transcriptions.create(**request, stream=True)
    assert "".join(chunk.choices[0]["delta"]["content"] for chunk in chunks) == whole.text
    assert gpt.audio.translations.create(**request).text


def test_a_broken_response_ends_with_a_numbered_error(fleet, gpt):
    def set_fault(name):
        for worker in fleet.client.workers():
            httpx.post(f"{worker.url}/fault", json={"fault": name}).raise_for_status()

    request = {"model": "demo", "input": "Hello.", "stream": True}
    set_fault("cut")
    try:
        with pytest.raises(openai.APIError, match="broke off"):
            list(gpt.responses.create(**request))
        with gpt.responses.with_streaming_response.create(**request) as response:
            events = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: ")]
    finally:
        set_fault("none")
    assert ResponseErrorEvent.model_validate(events[-1]).sequence_number == events[-2]["sequence_number"] + 1
