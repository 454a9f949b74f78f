"""What `rollscope servers up` tells a server: its settings, its address, and those of the others."""

import json
import os
from pathlib import Path
from typing import Any

import httpx

Json = dict[str, Any]


def read_config() -> Json:
    return json.loads(Path(os.environ["ROLLSCOPE_CONFIG"]).read_bytes())


def settings_of(config: Json, instance: str | None = None) -> Json:
    """Find an instance's settings under its type and its folder. By default they are this server's own."""
    (folders,) = config[instance or os.environ["ROLLSCOPE_SERVER"]].values()
    (settings,) = folders.values()
    return settings


def own_address() -> Json:
    return {"host": os.environ["ROLLSCOPE_HOST"], "port": int(os.environ["ROLLSCOPE_PORT"])}


def url_of(config: Json, reference: Json) -> httpx.URL:
    settings = settings_of(config, reference["name"])
    return httpx.URL(scheme="http", host=settings["host"], port=settings["port"])


def connect_to_model(config: Json, settings: Json) -> httpx.AsyncClient:
    """Make a client for `base_url`, or without one for the instance that `model_server` names."""
    url = httpx.URL(settings["base_url"] or url_of(config, settings["model_server"]).join("/v1"))
    return httpx.AsyncClient(
        base_url=url,
        headers={"Authorization": f"Bearer {settings['api_key']}"} if settings["api_key"] else None,
        timeout=600,
        limits=httpx.Limits(max_connections=None),  # `collect --concurrency` sets the limit
        trust_env=url.host not in ("127.0.0.1", "localhost"),  # a proxy cannot reach our loopback
    )
