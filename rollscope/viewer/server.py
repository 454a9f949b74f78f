"""Serve the pages on this machine."""

import errno
import ipaddress
import os
import socket
import sys
from collections.abc import Iterable

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from rollscope.core.errors import InputError
from rollscope.datasets.config import ProfileConfig
from rollscope.viewer.catalog import Catalog
from rollscope.viewer.listing import Listing
from rollscope.viewer.pages import Pages

FIRST_PORT = 7860

_PORTS_TRIED = 100
_HEADERS = [
    # A second line of defence behind escaping: no inline script, and nothing from elsewhere.
    (
        "Content-Security-Policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    ("X-Content-Type-Options", "nosniff"),
    ("Referrer-Policy", "no-referrer"),
    ("Cache-Control", "no-cache"),
]


def serve(
    paths: Iterable[str], config: ProfileConfig, *, host: str, port: int | None, task: str | None = None
) -> None:
    """Print the address, of the task's page if one is given, and serve until interrupted."""
    with _listen(host, port) as listener:
        catalog = Catalog(paths, config)
        catalog.check()
        address, port = listener.getsockname()[:2]
        allowed_hosts = ["localhost", "127.0.0.1", "[::1]", _in_url(host), _in_url(address)]
        if not ipaddress.ip_address(address).is_loopback:
            allowed_hosts = ["*"]
            print(f"Warning: anyone who can reach {host} can read these files.", file=sys.stderr)
        page = "" if task is None else f"/compare{Listing().task_query(task)}"
        print(f"Reading rollouts at http://{_in_url(host)}:{port}{page} (Ctrl-C stops)", flush=True)
        settings = uvicorn.Config(
            make_app(catalog, allowed_hosts),
            headers=_HEADERS,
            log_level="warning",
            lifespan="off",
            timeout_graceful_shutdown=1,
        )
        uvicorn.Server(settings).run([listener])


def make_app(catalog: Catalog, allowed_hosts: list[str]) -> Starlette:
    """Route the pages. The Host check keeps out a site whose name has been pointed at this machine."""
    pages = Pages(catalog)
    return Starlette(
        routes=[
            Route("/", pages.home),
            Route("/version", pages.version),
            Route("/rollouts/{address}", pages.rollout),
            Route("/compare", pages.task),
            Route("/diff", pages.pair),
            Mount("/static", StaticFiles(packages=[("rollscope.viewer", "static")])),
        ],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts, www_redirect=False)],
        exception_handlers={HTTPException: pages.error, InputError: pages.error},
    )


def _listen(host: str, port: int | None) -> socket.socket:
    if not host:
        raise InputError("--host is empty. Give an address, such as 127.0.0.1.")
    if port is not None and not 0 <= port < 2**16:
        raise InputError(f"--port must be between 0 and 65535, not {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate in range(FIRST_PORT, FIRST_PORT + _PORTS_TRIED) if port is None else [port]:
        try:
            return socket.create_server((host, candidate), family=family)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
                raise InputError(f"Cannot listen on {host}, port {candidate}: {reason}.") from None
    raise InputError(f"Port {candidate} is in use. Choose another with --port; 0 takes any that is free.")


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host
