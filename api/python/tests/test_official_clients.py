"""The official OpenAI and Anthropic clients work through the router, unchanged."""

import anthropic
import openai
import pytest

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
