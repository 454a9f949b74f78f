"""The head server: the instance list and the configuration, on loopback."""

import base64
import secrets
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import uvicorn
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rollscope.servers.config.schema import LOOPBACK


class Head:
    def __init__(self) -> None:
        self.password = secrets.token_hex(16)
        self._login = f"server:{self.password}"

    @property
    def host_with_login(self) -> str:
        """Gym's client pastes the host into a URL, so this makes it log in with no change to its code."""
        return f"{self._login}@{LOOPBACK}"

    @contextmanager
    def serve(
        self, listener: socket.socket, pages: Mapping[str, object], private: Mapping[str, object]
    ) -> Iterator[None]:
        """Serve each value as JSON at its path. After a login, those of `private` take their place."""
        pages = {"/": list(pages), **pages}
        expected = b"Basic " + base64.b64encode(self._login.encode())

        async def show(request: Request) -> Response:
            logged_in = secrets.compare_digest(request.headers.get("authorization", "").encode(), expected)
            page = {**pages, **(private if logged_in else {})}[request.url.path]
            return Response(to_json(page, inf_nan_mode="strings"), media_type="application/json")

        app = Starlette(
            routes=[Route(path, show) for path in pages],
            # A web page can point its own host name at 127.0.0.1.
            middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK, "localhost"])],
        )
        server = uvicorn.Server(
            uvicorn.Config(app, log_level="error", lifespan="off", timeout_graceful_shutdown=1)
        )
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()
