import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import yaml

from servers import REPOSITORY, Engine, Process, Router, free_address

ENVOY = REPOSITORY / ".tools/envoy/envoy/_bin/envoy"
TYPES = "type.googleapis.com/envoy.extensions."


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    """Two servers for the whole run. Tests keep apart by using prompts of their own."""
    folder = tmp_path_factory.mktemp("engines")
    with ExitStack() as running:
        started = {name: Engine(name, folder) for name in "ab"}
        for engine in started.values():
            running.callback(engine.stop)
        for engine in started.values():
            engine.wait_until_ready()
        yield started


def socket_address(address):
    host, port = address.split(":")
    return {"socket_address": {"address": host, "port_value": int(port)}}


def envoy_config(listen, picker, pool, subset, tls, refuse_at):
    """Return the configuration that the project ships, with this test's addresses."""
    config = yaml.safe_load((REPOSITORY / "deploy/envoy/envoy.yaml").read_text())
    (listener,), clusters = (config["static_resources"][key] for key in ("listeners", "clusters"))
    listener["address"] = socket_address(listen)
    for cluster, addresses in zip(clusters, ([picker], pool), strict=True):
        endpoints = [{"endpoint": {"address": socket_address(each)}} for each in addresses]
        cluster["load_assignment"]["endpoints"] = [{"lb_endpoints": endpoints}]
    filters = listener["filter_chains"][0]["filters"][0]["typed_config"]["http_filters"]
    if subset is not None:
        value = {"x-gateway-destination-endpoint-subset": subset}
        hint = {
            "@type": TYPES + "filters.http.set_metadata.v3.Config",
            "metadata": [{"metadata_namespace": "envoy.lb.subset_hint", "value": value}],
        }
        filters.insert(0, {"name": "subset", "typed_config": hint})
    if refuse_at is not None:
        fault = {
            "@type": TYPES + "filters.http.fault.v3.HTTPFault",
            "abort": {"http_status": 429, "percentage": {"numerator": 100}},
            "headers": [{"name": ":method", "string_match": {"exact": "POST"}}],
        }
        filters.insert(refuse_at, {"name": "policy", "typed_config": fault})
    if tls:
        context = {
            "@type": TYPES + "transport_sockets.tls.v3.UpstreamTlsContext",
            "common_tls_context": {"alpn_protocols": ["h2"]},
        }
        clusters[0]["transport_socket"] = {"name": "tls", "typed_config": context}
    return config


@pytest.fixture
def start_gateway(engines, tmp_path_factory):
    """Start a router and an Envoy. The result stands in for a Router, with its clients sent to Envoy."""
    with ExitStack() as running:

        def start(flags=(), pool=None, subset=None, refuse_at=None):
            folder = tmp_path_factory.mktemp("gateway")
            listen, picker = free_address(), free_address()
            specs = [engine.spec() for engine in engines.values()]
            router = Router(specs, folder, ("--ext-proc", picker, *flags))
            running.callback(router.stop)

            pool = pool or [engine.address for engine in engines.values()]
            tls = "--ext-proc-self-signed" in flags
            config = envoy_config(listen, picker, pool, subset, tls, refuse_at)
            (folder / "envoy.json").write_text(json.dumps(config))
            command = [str(ENVOY), "-c", str(folder / "envoy.json"), "--concurrency", "1"]
            envoy = Process([*command, "--disable-hot-restart"], folder / "envoy.log", {})
            running.callback(envoy.stop)

            url = f"http://{listen}"
            envoy.wait_until_ok(f"{url}/health", 120)
            router.wait_for_mode("exact", len(specs))
            client = router.openai.with_options(base_url=f"{url}/v1")
            return SimpleNamespace(
                url=url, openai=client, router=router, query=router.query, log=router.log
            )

        yield start
