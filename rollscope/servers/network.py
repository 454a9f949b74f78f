"""Reserve ports, and tell whether a server answers."""

import socket
import ssl
from functools import cache

import httpx

from rollscope.core.errors import InputError

_REACHABLE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def reserve(name: str, host: str, port: int | None) -> socket.socket:
    """Hold `port`, or a free one. If a stranger has it, its answers must not pass for our server's."""
    try:
        return socket.create_server(
            (host, port or 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise InputError(f"{name} cannot listen on {host}:{port or 'any port'}: {cause}") from error


def url_of(host: str, port: int) -> str:
    return str(httpx.URL(scheme="http", host=_REACHABLE.get(host, host), port=port))


def answers(url: str) -> bool:
    """Say whether a server answers. Any status will do, except the 503 of one that is still loading."""
    try:
        with httpx.stream("GET", url, timeout=2, trust_env=False, verify=_tls()) as response:
            return response.status_code != httpx.codes.SERVICE_UNAVAILABLE
    except httpx.TransportError:
        return False


@cache
def _tls() -> ssl.SSLContext:
    """Make an empty TLS context. Probes use plain HTTP, and httpx would load every certificate for each."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
