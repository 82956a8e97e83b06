"""The settings and connections that the blocking client and the asyncio client share."""

import os
import ssl
from typing import Generic, TypeVar

import httpx

from kvrouter import _wire

# With a cap on connections, a renewal could wait behind other calls until too late.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=100)

Connection = TypeVar("Connection", httpx.Client, httpx.AsyncClient)


class BaseClient(Generic[Connection]):
    """Opens the connections, of the kind that a subclass names."""

    _connection: type[Connection]

    def __init__(
        self,
        admin_url: str = "http://127.0.0.1:8081",
        *,
        token: str | None = None,
        http_url: str | None = None,
        api_key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float = 60,
        generation_timeout: float = 600,
    ) -> None:
        trust = True if ca_file is None else ssl.create_default_context(cafile=ca_file)
        self._admin: Connection = self._connection(
            base_url=admin_url,
            headers=_wire.bearer(token),
            verify=trust,
            limits=_LIMITS,
            timeout=timeout,
        )
        self._http: Connection = self._connection(
            verify=trust,
            limits=_LIMITS,
            timeout=httpx.Timeout(timeout, read=generation_timeout),
        )
        self._http_url = http_url
        self._api_key = api_key
        self._block_sizes = _wire.BlockSizes()
