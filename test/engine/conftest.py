from contextlib import ExitStack

import pytest

from servers import Engine, Router


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    """Two servers for the whole run. Tests keep apart by using prompts of their own."""
    folder = tmp_path_factory.mktemp("engines")
    with ExitStack() as running:
        started = {}
        for name in ("a", "b"):
            started[name] = Engine(name, folder)
            running.callback(started[name].stop)
        for engine in started.values():
            engine.wait_until_ready()
        yield started


@pytest.fixture
def start_router(tmp_path_factory):
    with ExitStack() as running:

        def start(specs, mode="exact", flags=()):
            router = Router(specs, tmp_path_factory.mktemp("router"), flags)
            running.callback(router.stop)
            router.wait_until_ok(f"{router.admin_url}/readyz", 60)
            if mode:
                router.wait_for_mode(mode, len(specs))
            return router

        yield start


@pytest.fixture
def router(engines, start_router):
    return start_router([engine.spec() for engine in engines.values()])
