"""Starts the real binary: a router that checks keys, and two simulated workers."""

import hashlib
import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from kvrouter import Client, RouterError

REPOSITORY = Path(__file__).resolve().parents[3]
KVROUTER = os.environ.get("KVROUTER_BINARY", REPOSITORY / "bin" / "kvrouter")


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def free_addresses(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


@contextmanager
def running(*args):
    with subprocess.Popen([KVROUTER, *args], stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child
        finally:
            child.kill()


def hashed(key):
    return ["sha256:" + hashlib.sha256(key.encode()).hexdigest()]


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    tenants = [
        {"name": "acme", "keys": hashed("acme-key"), "permissions": ["pin"]},
        {"name": "guest", "keys": hashed("guest-key")},
    ]
    roles = ("read", "schedule", "admin")
    tokens = [{"role": role, "keys": hashed(f"{role}-token")} for role in roles]
    (folder / "tenants").write_text(json.dumps({"tenants": tenants}))
    (folder / "tokens").write_text(json.dumps({"tokens": tokens}))
    (folder / "worker-key").write_text("worker-key")

    with ExitStack() as stack:
        flags = []
        for name in ("a", "b"):
            key = f"--api-key-file={folder / 'worker-key'}"
            sim = stack.enter_context(running("sim", f"--name={name}", "--listen=127.0.0.1:0", key))
            spec = sim.stdout.readline().strip()
            assert spec, "the worker did not start"
            flags.append(f"--worker={spec}")
        http, admin, grpc = free_addresses(3)
        flags += [f"--http={http}", f"--admin={admin}", f"--grpc={grpc}"]
        flags += [f"--tenants={folder / 'tenants'}", f"--admin-tokens={folder / 'tokens'}"]
        flags += [f"--worker-key-file={folder / 'worker-key'}", f"--state-dir={folder / 'state'}"]
        router = stack.enter_context(running("serve", *flags))
        settings = {
            "admin_url": f"http://{admin}",
            "token": "schedule-token\n",
            "http_url": f"http://{http}/v1",
            "api_key": "acme-key",
        }
        client = stack.enter_context(Client(**settings))

        def ready():
            assert router.poll() is None, "the router ended"
            try:
                return [w.mode for w in client.workers() if w.healthy] == ["exact", "exact"]
            except (httpx.TransportError, RouterError):
                return False

        wait_for(ready)
        yield SimpleNamespace(settings=settings, client=client)


@pytest.fixture
def router(fleet):
    """A client, for a fleet with no request in flight."""
    wait_for(lambda: not any(w.active_requests for w in fleet.client.workers()))
    return fleet.client
