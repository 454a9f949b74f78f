"""Find the secrets in a configuration, and keep them out of whatever is shown or saved."""

import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from rollscope.core.settings import plain

MASK = "***"
_MOST_ENTRIES = 1000

# These patterns read a name as lower-case words joined by `_`, without its digits.
_CERTAIN_NAME = re.compile(
    r"(^|_)(\w*pass(word|wd|phrase)s?|(api|access|auth|bearer|client|license|private|refresh|secret)"
    r"_?(keys?|tokens?|secrets?))(_|$)"
)
_ABOUT_A_SECRET = re.compile(r"_(dir|env|file|header|len|length|name|path|url|var|variable)$")
_LIKELY_NAME = re.compile(
    r"(^|_)(keys?|token|secrets?|credentials?|auth|authorization|cookie|pass|pat|webhook(_url)?)$|_(pwd|pw)$"
)
# Keys of a row or an observation, tokens of a vocabulary and passes of a network are no credentials.
_HARMLESS_NAME = re.compile(
    r"(^|_)((action|advantage|agent|answer|best|cache|cnn|data|done|env|goal|group|id|image|in|info|input"
    r"|label|log|loss|mask|metric|mlp|monitor|obs|observation|out|output|policy_obs|primary|prng|prompt|public"
    r"|question|random|response|reward|rng|score|sort|state|success|target|task|text|value)_keys?"
    r"|(bos|cls|end|eod|eos|eot|image|mask|pad|per|sep|special|start|stop|think|unk)_token"
    r"|(backward|first|forward|high|low|multi|per|second|single)_pass)$"
)
_SECRETS_IN_TEXT = (
    re.compile(r"://[^/\s:@]*:(?P<secret>[^/\s]+)@"),
    re.compile(r"https?://(?P<secret>[^/\s:@]+)(:(x-oauth-basic)?)?@"),
    re.compile(r"(?<![\w.-])(?P<name>[\w.-]+)=(?=(?P<secret>[^&#;\s]+))"),
    re.compile(r"(?<!\S)--(?P<name>[\w.-]+) +(?P<secret>[^-\s]\S*)"),
    re.compile(r"\bBearer (?P<secret>[\w.~+/=-]{8,})"),
    re.compile(r"\b(?P<secret>sk-[\w-]{20,}|(gh[pousr]|github_pat)_\w{30,}|hf_[A-Za-z0-9]{30,})"),
)


def masked(config: object) -> Any:
    """Return the config as loggers get it: plain JSON values, with `***` for each secret."""
    values = plain(config)
    return _abridged(Masker(values).tree(values))


def _abridged(node: object, depth: int = 0) -> object:
    """Replace data, such as an env's list of levels, with a checksum that still tells two runs apart."""
    if depth and isinstance(node, list | dict) and len(node) > _MOST_ENTRIES:
        return f"{len(node):,} entries, CRC {zlib.crc32(json.dumps(node).encode()):08x}"
    if isinstance(node, dict):
        return {key: _abridged(value, depth + 1) for key, value in node.items()}
    return [_abridged(value, depth + 1) for value in node] if isinstance(node, list) else node


def is_secret(name: object, value: object) -> bool:
    """Tell whether a setting such as `policy_api_key_2`, `apiKey` or `X-Auth-Token` holds a credential."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", "_", str(name)).lower().strip("_")
    if _holds_server(value):  # it may well be called `find_the_key`; its settings go by their own names
        return False
    if _CERTAIN_NAME.search(words):
        return not _ABOUT_A_SECRET.search(words)
    is_count = words.endswith(("key", "keys", "token")) and re.fullmatch(r"-?[\d.]{1,6}", str(value))
    return bool(_LIKELY_NAME.search(words)) and not _HARMLESS_NAME.search(words) and not is_count


class Masker:
    """Hides the secrets of a configuration, and those among the environment variables."""

    def __init__(self, config: object = None) -> None:
        # A very short value, such as the `x` given to an endpoint that wants no key, would mangle every log.
        found = {secret for secret in _secrets(config) if len(secret) >= 4}
        found |= {secret for secret in _secrets(dict(os.environ)) if len(secret) >= 8}
        found |= {json.dumps(secret)[1:-1] for secret in found}
        self._secrets = sorted(found, key=len, reverse=True)

    def text(self, text: str) -> str:
        """Replace each known secret in the text."""
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return text

    def tree(self, node: object, *, secret: bool = False) -> Any:
        """Copy a config, hiding all values under a secret's name, and the same values wherever else."""
        if isinstance(node, Mapping):
            return {
                key: self.tree(value, secret=secret or is_secret(key, value)) for key, value in node.items()
            }
        if isinstance(node, list):
            return [self.tree(value, secret=secret) for value in node]
        if secret and _can_be_secret(node):
            return MASK
        if not isinstance(node, str):
            return node
        text = self.text(node)
        # What is left was too short to be replaced everywhere.
        for start, end in sorted({match.span("secret") for match in _matches(text)}, reverse=True):
            text = text[:start] + MASK + text[end:]
        return text


def _holds_server(node: object) -> bool:
    return isinstance(node, Mapping) and ("entrypoint" in node or any(map(_holds_server, node.values())))


def _can_be_secret(value: object) -> bool:
    return not isinstance(value, bool) and value not in (None, "")


def _secrets(node: object, *, secret: bool = False) -> Iterator[str]:
    if isinstance(node, Mapping):
        for key, value in node.items():
            yield from _secrets(value, secret=secret or is_secret(key, value))
    elif isinstance(node, list):
        for value in node:
            yield from _secrets(value, secret=secret)
        if not secret and all(isinstance(value, str) for value in node):  # it may be a command line
            yield from _secrets(" ".join(node))
    elif secret and _can_be_secret(node):
        # Logs are masked a line at a time, and a token is often printed without its scheme.
        yield from (re.sub(r"^(Bearer|Basic) ", "", line.strip()) for line in str(node).splitlines())
    elif isinstance(node, str):
        yield from (match["secret"] for match in _matches(node))


def _matches(text: str) -> Iterator[re.Match[str]]:
    """Find the secrets inside a URL, a command line or a connection string."""
    for pattern in _SECRETS_IN_TEXT:
        for match in pattern.finditer(text):
            if "name" not in pattern.groupindex or is_secret(match["name"], match["secret"]):
                yield match
