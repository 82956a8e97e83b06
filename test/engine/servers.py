"""Starts and stops vLLM and kvrouter processes, on loopback only."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import httpx
from openai import DefaultHttpxClient, OpenAI

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZE = 16
CACHE_BLOCKS = 1024
MAX_MODEL_LEN = 4096
REPOSITORY = Path(__file__).resolve().parents[2]
KVROUTER = Path(os.environ.get("KVROUTER_BINARY", REPOSITORY / "bin" / "kvrouter"))

# Stands for an engine's own folder in its flags.
FOLDER = "$FOLDER"
DISK_OFFLOAD = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {
        "spec_name": "TieringOffloadingSpec",
        "cpu_bytes_to_use": 12 << 20,  # half of the cache, so that older blocks are only on disk
        "secondary_tiers": [{"type": "fs", "root_dir": f"{FOLDER}/kv", "enable_kv_events": True}],
    },
}
# The flags of each kind of vLLM server that is tested.
VARIANTS = {
    "plain": (),
    "ranks": ("--data-parallel-size", "2", "--api-server-count", "1"),
    "offload": ("--kv-offloading-size", "1"),  # about three caches
    "window": ("--additional-config", json.dumps({"layers": [64, "full"]})),
    "mamba": ("--additional-config", json.dumps({"layers": ["mamba", "mamba", "full"]})),
    "disk": (
        *("--hf-overrides", json.dumps({"num_hidden_layers": 2})),  # for small files
        *("--kv-transfer-config", json.dumps(DISK_OFFLOAD)),
    ),
}

T = TypeVar("T")

http = httpx.Client(timeout=60, trust_env=False)


def wait_for(what: str, check: Callable[[], T | None], seconds: float = 30) -> T:
    """Poll until check returns something true, and return that."""
    deadline = time.monotonic() + seconds
    pause = 0.005
    while not (result := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(pause)
        pause = min(pause * 2, 0.5)
    return result


# These lie below the ports that the system hands out, one of which a connection could take in the
# minute before its server binds it. Each is offered once.
_ports = iter(random.sample(range(20_000, 32_000), 1000))


def free_address() -> str:
    """Return a loopback host:port that nothing listens on."""
    for port in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return f"127.0.0.1:{port}"
    raise RuntimeError("no free port is left on loopback")


class Process:
    """A child in its own process group, with its output in a file."""

    def __init__(self, command: Sequence[str], log: Path, env: dict[str, str]) -> None:
        self.log = log
        self._command = command
        self._env = os.environ | env
        self.start()

    def start(self) -> None:
        """Start the process, or start it again after stop."""
        with self.log.open("ab") as output:
            self._child = subprocess.Popen(
                self._command,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def pid(self) -> int:
        return self._child.pid

    def wait_until_ok(self, url: str, seconds: float) -> None:
        """Wait for a 200 from url, and fail at once if the process ends first."""

        def answers() -> bool:
            if self._child.poll() is not None:
                raise RuntimeError(f"{self.log} ends with:\n{self.log.read_text()[-4000:]}")
            try:
                return http.get(url).status_code == httpx.codes.OK
            except httpx.TransportError:
                return False

        wait_for(f"{url} (see {self.log})", answers, seconds)

    def kill(self) -> None:
        """End the process and its children at once, as the loss of their machine does."""
        os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()

    def stop(self) -> None:
        """End the process, and its children too if it does not go by itself."""
        self._child.terminate()
        try:
            self._child.wait(20)
        except subprocess.TimeoutExpired:
            os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()


class Engine(Process):
    """`vllm serve` with adapters, usage details and, unless told otherwise, KV events."""

    def __init__(
        self,
        name: str,
        folder: Path,
        *,
        model: str = MODEL,
        events: bool = True,
        flags: Sequence[str] = (),
        env: dict[str, str] | None = None,
    ) -> None:
        self.name = name
        self.address = free_address()
        self.url = f"http://{self.address}"
        host, port = self.address.split(":")
        command = [
            *(str(Path(sys.executable).with_name("vllm")), "serve", model),
            *("--host", host, "--port", port),
            *("--max-model-len", str(MAX_MODEL_LEN)),
            *("--block-size", str(BLOCK_SIZE)),
            *("--num-gpu-blocks-override", str(CACHE_BLOCKS)),
            *("--enable-lora", "--max-loras", "4"),
            *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
            "--enable-prompt-tokens-details",
            "--enable-scale-out",
            "--trust-request-chat-template",
            "--enforce-eager",
            "--disable-uvicorn-access-log",
            *(flag.replace(FOLDER, str(folder)) for flag in flags),
        ]
        if events:
            # Exactly this form binds a free port on VLLM_HOST_IP. With a port number the
            # publisher binds every interface, and with a host it connects instead.
            any_port = "tcp://*:0"
            config = {
                "enable_kv_cache_events": True,
                "publisher": "zmq",
                "endpoint": any_port,
                "replay_endpoint": any_port,
                "topic": "kv",
            }
            command += ["--kv-events-config", json.dumps(config)]
        usual = {
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True",
            "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # or each of its processes imports it all again
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        super().__init__(command, folder / f"vllm-{name}.log", usual | (env or {}))

    def wait_until_ready(self) -> None:
        self.wait_until_ok(f"{self.url}/health", 600)

    def event_source(self, rank: int = 0) -> dict[str, Any]:
        """Return the publisher's settings, with the ports that it was given."""
        source: dict[str, Any] = http.get(f"{self.url}/kv_event_sources").json()[str(rank)]
        return source

    def spec(self) -> str:
        """Return a --worker value that leaves the router nothing to discover about events."""
        source = self.event_source()
        events, replay = source["endpoint"], source["replay_endpoint"]
        return f"{self.url},name={self.name},events={events},replay={replay}"

    def metric(self, name: str, rank: int | None = None) -> float:
        """Sum a metric's series, over all ranks or one."""
        label = "" if rank is None else f'engine="{rank}"'
        lines = http.get(f"{self.url}/metrics").text.splitlines()
        series = [line for line in lines if line.startswith(name + "{") and label in line]
        return sum(float(line.split()[-1]) for line in series)

    def clear_cache(self) -> None:
        reset = f"{self.url}/reset_prefix_cache"
        wait_for("an idle cache to reset", lambda: http.post(reset).json()["success"])


def doctor(*engines: Engine) -> subprocess.CompletedProcess[str]:
    workers = [word for engine in engines for word in ("--worker", engine.url)]
    command = [str(KVROUTER), "doctor", *workers]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


class Router(Process):
    """`kvrouter serve` with its defaults, in front of the given workers."""

    def __init__(self, specs: Sequence[str], folder: Path, flags: Sequence[str] = ()) -> None:
        client, admin = free_address(), free_address()
        self.url, self.admin_url = f"http://{client}", f"http://{admin}"
        self.openai = OpenAI(
            base_url=f"{self.url}/v1",
            api_key="unused",
            max_retries=0,
            timeout=60,
            http_client=DefaultHttpxClient(trust_env=False),
        )
        command = [
            *(str(KVROUTER), "serve", "--state-dir", str(folder / "state")),
            *("--http", client, "--admin", admin, "--grpc", free_address()),
            *(word for spec in specs for word in ("--worker", spec)),
            *("--drain-pause", "0s"),
            *flags,
        ]
        super().__init__(command, folder / "kvrouter.log", {})

    def admin(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """GET from the admin port, or POST body to it, and return the JSON of a 200."""
        response = http.request("GET" if body is None else "POST", self.admin_url + path, json=body)
        if response.status_code != httpx.codes.OK:
            raise RuntimeError(f"{path} answered {response.status_code}: {response.text}")
        return response.json()

    def workers(self) -> dict[str, Any]:
        return {worker["id"]: worker for worker in self.admin("/v1/router/workers")["workers"]}

    def problems(self) -> list[Any]:
        return [problem for worker in self.workers().values() for problem in worker["problems"]]

    def query(self, request: dict[str, Any]) -> Any:
        """Ask where an OpenAI request would go."""
        body = {key: request[key] for key in ("model", "cache_salt") if key in request}
        return self.admin("/v1/router/query", body | {"request_json": json.dumps(request)})

    def wait_for_mode(self, mode: str, workers: int) -> None:
        def reached() -> bool:
            states = [(w["healthy"], w["mode"]) for w in self.workers().values()]
            return states == [(True, mode)] * workers

        wait_for(f"{workers} healthy workers in mode {mode} (see {self.log})", reached, 60)
