"""The head server: the instance list and the masked configuration, on loopback."""

import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import uvicorn
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import Response
from starlette.routing import Route

from rollscope.servers.config import LOOPBACK


@contextmanager
def serve_head(listener: socket.socket, pages: Mapping[str, object]) -> Iterator[None]:
    """Serve each value as JSON at its path, and the list of paths at `/`."""
    app = Starlette(
        routes=[
            Route(path, Response(to_json(page, inf_nan_mode="strings"), media_type="application/json"))
            for path, page in {"/": list(pages), **pages}.items()
        ],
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
