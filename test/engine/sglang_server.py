"""Starts SGLang's own server on the CPU, on loopback only, and reads its events."""

import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import zmq
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from servers import (
    BLOCK_SIZE,
    CACHE_BLOCKS,
    MAX_MODEL_LEN,
    MODEL,
    REPOSITORY,
    Process,
    free_address,
    http,
    wait_for,
)

PYTHON = REPOSITORY / ".tools" / "sglang" / "bin" / "python"
# SGLang loads no adapter without a key.
ADMIN_KEY = "for-tests-only"
AS_ADMIN = {"authorization": f"Bearer {ADMIN_KEY}"}
ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).with_name("sglang_cpu")),
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_PLUGINS": "",  # it imports vLLM, which is on its path
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}


# The release whose events are arrays that show neither salt nor adapter. It comes first on the path.
OLD_RELEASE = REPOSITORY / ".tools" / "sglang-old"
# Random weights, a tenth as wide, where no adapter is loaded: a step then costs next to nothing.
NARROW = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
NARROW |= {"num_attention_heads": 1, "num_key_value_heads": 1}
DUMMY = ("--load-format", "dummy", "--json-model-override-args", json.dumps(NARROW))
ADAPTERS = (
    *("--enable-lora", "--lora-backend", "torch_native", "--max-lora-rank", "16"),
    *("--lora-target-modules", "o_proj"),
)


@functools.cache
def model_folder() -> str:
    """Return a folder with the test model's files. With dummy weights, SGLang loads no adapter."""
    patterns = ["*token*.json", "*config.json", "*.jinja", "model.safetensors"]
    return str(snapshot_download(MODEL, allow_patterns=patterns))


class SGLang(Process):
    """`sglang.launch_server` with the model's first layer, adapters and KV events."""

    def __init__(
        self, name: str, folder: Path, flags: Sequence[str] = (), *, old: bool = False
    ) -> None:
        self.name = name
        self.address = free_address()
        self.url = f"http://{self.address}"
        self.events, self.replay = f"tcp://{free_address()}", f"tcp://{free_address()}"
        if old:  # it binds a TCP port only on every interface
            self.events, self.replay = f"ipc://{folder}/events", f"ipc://{folder}/replay"
        host, port = self.address.split(":")
        events = {
            "publisher": "zmq",
            "endpoint": self.events,
            "replay_endpoint": self.replay,
        } | ({} if old else {"bind": True})
        command = [
            *(str(PYTHON), "-m", "sglang.launch_server", "--host", host, "--port", port),
            *("--model-path", model_folder(), "--served-model-name", MODEL),
            *("--device", "cpu", "--dtype", "float32"),
            *("--json-model-override-args", json.dumps({"num_hidden_layers": 1})),
            *("--attention-backend", "torch_native", "--sampling-backend", "pytorch"),
            *("--context-length", str(MAX_MODEL_LEN), "--page-size", str(BLOCK_SIZE)),
            *("--max-total-tokens", str(CACHE_BLOCKS * BLOCK_SIZE)),
            *(() if "dummy" in flags else ADAPTERS),
            *("--kv-events-config", json.dumps(events), "--tool-call-parser", "hermes"),
            *("--enable-cache-report", "--enable-metrics"),
            *(() if old else ("--enable-response-store", "--trust-request-chat-template")),
            *("--disable-overlap-schedule", "--sleep-on-idle"),
            *("--log-level-http", "warning", "--skip-server-warmup"),
            *("--admin-api-key", ADMIN_KEY),
            *flags,
        ]
        env = dict(ENVIRONMENT)
        if old:
            env["PYTHONPATH"] = f"{OLD_RELEASE}:{env['PYTHONPATH']}"
        if "--dp-size" in flags:  # it demands cores for each rank, though only AMX obeys them
            env["SGLANG_CPU_OMP_THREADS_BIND"] = "0|0"
        super().__init__(command, folder / f"sglang-{name}.log", env)

    def wait_until_ready(self) -> None:
        self.wait_until_ok(f"{self.url}/health", 1200)

    def spec(self) -> str:
        """Return a --worker value. The router finds the event sockets by itself."""
        return f"{self.url},name={self.name}"

    def clear_cache(self) -> None:
        flush = f"{self.url}/flush_cache"
        wait_for("an idle cache to flush", lambda: http.post(flush, headers=AS_ADMIN).is_success)


@contextmanager
def running(folder: Path, flags: dict[str, Sequence[str]]) -> Iterator[dict[str, SGLang]]:
    """Run a server for each name."""
    with ExitStack() as stack:
        started = {}
        for name, own in flags.items():
            started[name] = SGLang(name, folder, own)
            stack.callback(started[name].stop)
        for server in started.values():
            server.wait_until_ready()
        yield started


class PromptReader:
    """Tells the tokens that a server prefills, on any route, from the events of its cache.

    The server must have pages of one token.
    """

    def __init__(self, server: SGLang) -> None:
        self.server = server
        self._events = zmq.Context.instance().socket(zmq.SUB)
        self._events.subscribe(b"")
        self._events.connect(server.events)
        self._salts = (f"{free_address()} {i}" for i in range(1 << 30))

        def subscribed() -> bool:
            self._send("/v1/completions", {"prompt": "Hi"}, next(self._salts))
            return bool(self._events.poll(1000))

        wait_for("the first event", subscribed)

    def _send(self, path: str, request: dict[str, Any], salt: str) -> Any:
        limit = "max_output_tokens" if path == "/v1/responses" else "max_tokens"
        body = request | {"model": MODEL, "cache_salt": salt, limit: 1}
        return http.post(self.server.url + path, json=body)

    def tokens(self, path: str, request: dict[str, Any]) -> list[int] | None:
        """Return the ids of a request's prompt, or None where the server refuses it."""
        salt = next(self._salts)
        response = self._send(path, request, salt)
        if response.is_error:  # it answers some invalid requests with a 500
            return None
        usage = response.json()["usage"]
        length = usage.get("prompt_tokens") or usage["input_tokens"]
        tokens: list[int] = []
        while len(tokens) < length:
            if not self._events.poll(30_000):
                raise TimeoutError(f"events showed {len(tokens)} of {length} tokens")
            for event in msgspec.msgpack.decode(self._events.recv_multipart()[-1])[1]:
                if event.get("cache_salt") == salt:
                    tokens += event["token_ids"]
        return tokens[:length]

    def text(self, tokens: list[int]) -> str:
        body = {"model": MODEL, "tokens": tokens, "skip_special_tokens": False}
        return str(http.post(f"{self.server.url}/v1/detokenize", json=body).json()["text"])


TEMPLATES = REPOSITORY / "internal" / "prompt" / "testdata"


def showing_templates() -> dict[str, Sequence[str]]:
    """Return the flags of two servers whose prompts show all that their templates are given."""
    return {
        name: ("--page-size", "1", "--chat-template", str(TEMPLATES / f"{name}.jinja"))
        for name in ("strings", "parts")
    }


BOS = "<|endoftext|>"
VISION_TOKENS = ("vision_start", "vision_end", "image_pad", "video_pad")
VISION_TEMPLATE = """\
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}
{%- for part in message.content %}{% if part.type == "text" %}{{ part.text }}
{%- else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def write_vision_model(folder: Path) -> str:
    """Write a tiny model of Qwen2-VL's kind, with no weights and the test model's vocabulary.

    SGLang runs SmolVLM only through transformers, and then turns its prefix cache off.
    """
    vocabulary = Tokenizer.from_file(f"{model_folder()}/tokenizer.json")
    vocabulary.add_special_tokens([f"<|{name}|>" for name in VISION_TOKENS])
    # With a BOS and with this class, its tokens differ from those of a text model with these files.
    vocabulary.post_processor = TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 0)])
    vocabulary.save(str(folder / "tokenizer.json"))
    ids = {
        f"{name.removesuffix('_pad')}_token_id": vocabulary.token_to_id(f"<|{name}|>")
        for name in VISION_TOKENS
    }
    model = {
        "architectures": ["Qwen2VLForConditionalGeneration"],
        "model_type": "qwen2_vl",
        "vocab_size": vocabulary.get_vocab_size(),
        "bos_token_id": 1,
        "eos_token_id": 2,
        "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]},
        "vision_config": {"depth": 1, "num_heads": 1, "in_chans": 3}
        | {"embed_dim": 64, "hidden_size": 64},
    }
    files = {
        "config.json": model | NARROW | ids,
        "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer"}
        | {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"},
        "preprocessor_config.json": {
            "processor_class": "Qwen2VLProcessor",
            "image_processor_type": "Qwen2VLImageProcessor",
            "min_pixels": 224 * 224,
            "max_pixels": 448 * 448,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(VISION_TEMPLATE)
    return str(folder)
