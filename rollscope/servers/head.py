"""The head server: the instance list and the configuration, on loopback."""

import base64
import secrets
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import uvicorn
from pydantic_core import to_json
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router

from rollscope.servers.config.schema import LOOPBACK


@contextmanager
def head_server(
    listener: socket.socket, pages: Mapping[str, object], login: str, private: Mapping[str, object]
) -> Iterator[None]:
    """Serve each value as JSON at its path. Given the `user:password` of `login`, `private` goes first."""
    pages = {"/": list(pages), **pages}
    expected = b"Basic " + base64.b64encode(login.encode())

    async def show(request: Request) -> Response:
        logged_in = secrets.compare_digest(request.headers.get("authorization", "").encode(), expected)
        page = {**pages, **(private if logged_in else {})}[request.url.path]
        return Response(to_json(page, inf_nan_mode="strings"), media_type="application/json")

    # The host is checked because a web page can point its own host name at 127.0.0.1.
    app = TrustedHostMiddleware(Router([Route(path, show) for path in pages]), [LOOPBACK, "localhost"])
    config = uvicorn.Config(app, log_level="error", lifespan="off", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
