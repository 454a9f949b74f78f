"""What a resolved configuration must look like: its servers, their references, the head server and Ray."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, PositiveInt, ValidationError, field_validator

from rollscope.core.errors import InputError
from rollscope.datasets.read.rows import Json

RESOURCES, AGENTS, MODELS = SERVER_TYPES = (
    "resources_servers",
    "responses_api_agents",
    "responses_api_models",
)
LOOPBACK = "127.0.0.1"

Settings = dict[str, Any]
"""A whole configuration. Its instances have the shape that `validate` checks, and the rest is free."""

Port = Annotated[int, Field(ge=1, le=65535)]
Model = TypeVar("Model", bound=BaseModel)


class Dataset(BaseModel):
    name: str
    type: str
    jsonl_fpath: str
    num_repeats: PositiveInt = 1


class Server(BaseModel):
    """What the launcher needs to know of one instance. Its other keys are the server's own business."""

    name: str = Field(pattern=r"^\w[\w.-]*$")
    type: str
    folder: str
    entrypoint: str
    host: str = Field(LOOPBACK, min_length=1)
    port: Port | None = None
    datasets: list[Dataset] | None = None


class HeadSettings(BaseModel, extra="forbid"):
    host: str = Field(LOOPBACK, pattern=r"^(127\.0\.0\.1|localhost)$")
    port: Port | None = None


class RaySettings(BaseModel, extra="forbid"):
    address: str | None = None
    num_cpus: int | None = Field(None, ge=0)
    num_gpus: int | None = Field(None, ge=0)

    @field_validator("address")
    @classmethod
    def _none_for_a_new_cluster(cls, address: str | None) -> str | None:
        return None if address in ("", "local") else address  # Ray would start one itself, less safely


@dataclass(frozen=True)
class Config:
    values: Settings
    files: list[Path]
    servers: list[Server]
    head: HeadSettings
    ray: RaySettings | None


def validate(values: Settings, files: list[Path]) -> Config:
    servers = [_server(name, value) for name, value in values.items() if _looks_like_server(value)]
    head = parse(HeadSettings, values.get("head_server") or {}, "head_server")
    types, owners = {server.name: server.type for server in servers}, {(LOOPBACK, head.port): "head_server"}
    for server in servers:
        for place, reference in references(values[server.name], server.name):
            _check_reference(place, reference, types)
        owner = owners.setdefault((server.host, server.port), server.name)
        if server.port and owner != server.name:
            raise InputError(f"{owner} and {server.name} both ask for port {server.port}")

    given = values.get("ray")
    ray = None if given in (None, False) else parse(RaySettings, {} if given is True else given, "ray")
    if ray and ray.address and (ray.num_cpus, ray.num_gpus) != (None, None):
        raise InputError("ray: num_cpus and num_gpus size a new cluster, but address joins one; drop either")
    return Config(values, files, servers, head, ray)


def defines_server(value: Json) -> bool:
    bodies = (body for folders in _values(value) for body in _values(folders))
    return any(isinstance(body, dict) and "entrypoint" in body for body in bodies)


def _looks_like_server(value: Json) -> bool:
    """Say whether an entry is a server, even with a misspelt type, which would pass as a setting."""
    return defines_server(value) or (isinstance(value, dict) and any(map(_resembles_type, value)))


def _resembles_type(text: object) -> bool:
    return bool(difflib.get_close_matches(str(text), SERVER_TYPES, cutoff=0.85))


def _values(node: Json) -> list[Json]:
    return list(node.values()) if isinstance(node, dict) else []


def _server(name: str, instance: Json) -> Server:
    kind, folders = _only_item(instance, name, "server type")
    if kind not in SERVER_TYPES:
        raise InputError(f"{name}: {kind!r} is not a server type; use one of {', '.join(SERVER_TYPES)}")
    folder, body = _only_item(folders, f"{name}.{kind}", "folder")
    place = f"{name}.{kind}.{folder}"
    if not isinstance(body, dict):
        raise InputError(f"{place}: expected the folder's settings, such as `entrypoint: app.py`")
    return parse(Server, {**body, "name": name, "type": kind, "folder": folder}, place)


def _only_item(node: Json, place: str, what: str) -> tuple[str, Json]:
    if not isinstance(node, dict) or len(node) != 1:
        found = ", ".join(map(str, node)) if isinstance(node, dict) else ""
        raise InputError(f"{place}: expected exactly one {what}, found {found or 'none'}")
    return next(iter(node.items()))


def references(node: Json, place: str) -> Iterator[tuple[str, dict[str, Json]]]:
    if isinstance(node, dict) and _resembles_type(node.get("type")):
        yield place, node
    elif isinstance(node, dict | list):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from references(value, f"{place}.{key}")


def _check_reference(place: str, reference: dict[str, Json], types: dict[str, str]) -> None:
    name, kind = str(reference.get("name")), reference["type"]
    if name not in types:
        raise InputError(f"{place} refers to {name!r}, which is not among the servers: {', '.join(types)}")
    if types[name] != kind:
        raise InputError(f"{place} refers to {name!r} as one of {kind}, but it is one of {types[name]}")


def parse(model: type[Model], data: Json, place: str) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = (f"{'.'.join([place, *map(str, each['loc'])])}: {each['msg']}" for each in error.errors())
        raise InputError("; ".join(problems)) from None
