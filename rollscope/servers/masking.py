"""Find the secrets in a configuration, and keep them out of whatever is shown or saved."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from setproctitle import setproctitle

MASK = "***"

_SECRET_NAME = re.compile(
    r"(^|_)(keys?|apikey|token|secrets?|password|passwd|passphrase|credentials?|auth|authorization|cookie)$"
)
# Keys of a row and tokens of a vocabulary are common in RL settings, and are not credentials.
_HARMLESS_NAME = re.compile(
    r"(^|_)((answer|group|id|input|label|output|prompt|public|question|response|reward|sort|task|text)_keys?"
    r"|(bos|end|eos|mask|pad|per|sep|start|stop|unk)_token)$"
)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
_URL_PARAMETER = re.compile(r"[?&]([\w-]+)=([^&#\s]+)")


def is_secret_name(name: object) -> bool:
    """Whether a key such as `policy_api_key`, `apiKey` or `X-Auth-Token` names a credential."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", str(name)).lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


class Masker:
    """Hides the secrets of a configuration, and of the environment variables that children inherit."""

    def __init__(self, config: object = None) -> None:
        # A very short value, such as the `x` given to an endpoint that wants no key, would mangle every log.
        found = {secret for secret in _secrets(config) if len(secret) >= 4}
        found |= {secret for secret in _secrets(dict(os.environ)) if len(secret) >= 8}
        found |= {json.dumps(secret)[1:-1] for secret in found}
        self._secrets = sorted(found, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return text

    def tree(self, node: object, *, secret: bool = False) -> Any:
        """A copy that hides all values under a secret's name, and those values wherever else they stand."""
        if isinstance(node, Mapping):
            return {
                key: self.tree(value, secret=secret or _guards(key, value)) for key, value in node.items()
            }
        if isinstance(node, list):
            return [self.tree(value, secret=secret) for value in node]
        if secret and _can_be_secret(node):
            return MASK
        return self.text(node) if isinstance(node, str) else node


def mask_own_arguments(masker: Masker) -> None:
    """Take secrets that were typed on the command line out of what `ps` shows for this process."""
    masked = [masker.text(argument) for argument in sys.orig_argv]
    if masked != sys.orig_argv:
        setproctitle(" ".join(masked))


def _guards(name: object, value: object) -> bool:
    # A server may well be called `find_the_key`; its settings are judged by their own names.
    return is_secret_name(name) and not _holds_server(value)


def _holds_server(node: object) -> bool:
    return isinstance(node, Mapping) and ("entrypoint" in node or any(map(_holds_server, node.values())))


def _can_be_secret(value: object) -> bool:
    return not isinstance(value, bool) and value not in (None, "")


def _secrets(node: object, *, secret: bool = False) -> Iterator[str]:
    if isinstance(node, Mapping):
        for key, value in node.items():
            yield from _secrets(value, secret=secret or _guards(key, value))
    elif isinstance(node, list):
        for value in node:
            yield from _secrets(value, secret=secret)
    elif secret and _can_be_secret(node):
        # Logs are masked a line at a time, and a token is often printed without its scheme.
        yield from (re.sub(r"^(Bearer|Basic) ", "", line.strip()) for line in str(node).splitlines())
    elif isinstance(node, str):
        yield from _URL_PASSWORD.findall(node)
        yield from (value for name, value in _URL_PARAMETER.findall(node) if is_secret_name(name))
