from contextlib import ExitStack

import httpx

from conftest import free_addresses, running, wait_for
from kvrouter import Client, RouterError


def test_a_query_names_both_workers_of_a_split():
    with ExitStack() as stack:
        http, admin, grpc = free_addresses(3)
        flags = [f"--http={http}", f"--admin={admin}", f"--grpc={grpc}", "--split=always"]
        for role in ("prefill", "decode"):
            sim = running("sim", f"--name={role}", f"--role={role}", "--listen=127.0.0.1:0")
            flags.append(f"--worker={stack.enter_context(sim).stdout.readline().strip()}")
        stack.enter_context(running("serve", *flags))
        client = stack.enter_context(Client(f"http://{admin}"))

        def joined():
            try:
                return [w.role for w in client.workers() if w.healthy] == ["decode", "prefill"]
            except (httpx.TransportError, RouterError):
                return False

        wait_for(joined)
        choice = client.query(token_ids=list(range(100)))
        assert (choice.prefill.id, choice.worker.id) == ("prefill", "decode")
