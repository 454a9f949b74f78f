"""Show JSON, such as a tool's arguments or output, as it was written and without its escapes."""

import json
import re
from contextlib import suppress
from typing import Literal, NamedTuple

from rollscope.datasets.read.lines import RowError
from rollscope.datasets.read.rows import Json, dig, parse_json

_BELOW = "(see below)"
_ESCAPED = re.compile(r'["\\\x00-\x1f]')
_INLINE_IMAGE = re.compile(r"data:image/(png|jpe?g|gif|webp|avif|bmp);base64,[A-Za-z0-9+/=\s]*")
_MOST_LAYERS = 4  # of JSON inside strings of JSON


class Part(NamedTuple):
    """Holds a piece of an entry. An `image` is a `data:` URL of a bitmap.

    Anything that would have to be fetched stays `json`. `code` is a string from within JSON, and the
    `label` before it is its key.
    """

    kind: Literal["text", "json", "image", "label", "code"]
    value: str


class Spelled(float):
    """Remembers a number's digits, so that 19.90 is not shown as 19.9."""

    def __init__(self, digits: str) -> None:
        self.digits = digits


def as_json(value: Json, indent: str = "\n") -> str:
    """Write indented JSON, with each `Spelled` number as it was."""
    inner = indent + "  "
    if value and isinstance(value, dict):
        items = (f"{inner}{as_json(key)}: {as_json(item, inner)}" for key, item in value.items())
        return f"{{{','.join(items)}{indent}}}"
    if value and isinstance(value, list):
        return f"[{','.join(inner + as_json(item, inner) for item in value)}{indent}]"
    return value.digits if isinstance(value, Spelled) else json.dumps(value, ensure_ascii=False)


def content_parts(content: Json) -> list[Part]:
    match content:
        case None | "":
            return []
        case list():
            return [part for item in content for part in content_parts(item)]
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return [Part("text", text)]
        case {"image_url": str(url) | {"url": str(url)}} if _INLINE_IMAGE.fullmatch(url):
            return [Part("image", url)]
        case _:
            return json_parts(content)


def payload_parts(value: Json) -> list[Part]:
    """Split a tool's arguments or output, which are usually JSON inside a string."""
    value = decoded(value)
    is_content = isinstance(value, list) and value and all(map(_is_content_part, value))
    return content_parts(value) if is_content or not isinstance(value, dict | list) else json_parts(value)


def json_parts(value: Json, path: str = "", layer: int = 0) -> list[Part]:
    """Give the JSON, and below it each of its strings that would be hard to read for its escapes."""
    below: list[Part] = []

    def plain(value: Json, path: str) -> Json:
        if isinstance(value, dict):
            return {key: plain(item, f"{path}.{key}") for key, item in value.items()}
        if isinstance(value, list):
            return [plain(item, f"{path}.{at}") for at, item in enumerate(value)]
        if not (isinstance(value, str) and _ESCAPED.search(value)):
            return value
        inner = decoded(value) if layer < _MOST_LAYERS else value
        below.append(Part("label", path[1:]))
        below.extend([Part("code", value)] if inner is value else json_parts(inner, path, layer + 1))
        return _BELOW

    rest = plain(value, path)
    is_all_below = isinstance(rest, dict) and below and all(item == _BELOW for item in rest.values())
    return below if is_all_below else [Part("json", as_json(rest)), *below]


def decoded(value: Json) -> Json:
    """Parse a string that holds a JSON object or array, and leave anything else as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(RowError):
            return parse_json(value.encode(errors="replace"), Spelled)
    return value


def _is_content_part(item: Json) -> bool:
    return dig(item, "type") in ("text", "input_text", "output_text", "input_image", "image_url")
