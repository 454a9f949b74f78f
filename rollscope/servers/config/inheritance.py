"""Gym's directives: `_inherit_from` moves a node, `_copy` copies it, and `_delete_key` drops keys."""

import re
from typing import Any

from omegaconf import MISSING

from rollscope.core.errors import InputError
from rollscope.datasets.read.rows import Json

_INHERIT, _COPY, _DELETE = "_inherit_from", "_copy", "_delete_key"
_SHORT_FORM = re.compile(r"\$\{(inherit_from|copy):\s*([^{}]*?)\s*\}")


def apply_inheritance(values: dict[str, Any]) -> dict[str, Any]:
    expander = _Expander(values)
    expanded: dict[str, Any] = expander.expand(values, "", ())
    for path in expander.moved:
        *parents, last = path.split(".")
        holder = expanded
        for key in parents:
            holder = inner if isinstance(inner := holder.get(key), dict) else {}
        holder.pop(last, None)
    return expanded


class _Expander:
    """Sources are read from the values as written, so the order of the keys makes no difference."""

    def __init__(self, written: dict[str, Any]) -> None:
        self._written = written
        self.moved: set[str] = set()

    def expand(self, node: Json, place: str, chain: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [self.expand(item, f"{place}[{index}]", chain) for index, item in enumerate(node)]
        if isinstance(node, str) and (short := _SHORT_FORM.fullmatch(node)):
            return self._source(f"_{short[1]}", short[2], place, chain)
        if not isinstance(node, dict):
            return node

        if _INHERIT in node and _COPY in node:
            raise InputError(f"{place} has both {_INHERIT} and {_COPY}; keep one")
        unwanted = _deleted_by(node, place)
        own = {
            key: self.expand(value, f"{place}.{key}".lstrip("."), chain)
            for key, value in node.items()
            if key not in {_INHERIT, _COPY, _DELETE, *unwanted}
        }
        directive = _INHERIT if _INHERIT in node else _COPY
        if directive not in node:
            return own
        base = self._source(directive, node[directive], place, chain)
        if base == MISSING:
            return base
        if not isinstance(base, dict):
            raise InputError(f"{place}: {directive} needs a mapping, and {node[directive]} is not one")
        if absent := unwanted - base.keys() - node.keys():
            raise InputError(f"{place}: {_DELETE} names {', '.join(sorted(absent))}, which it does not have")
        return _merged(base, own, node)

    def _source(self, directive: str, path: Json, place: str, chain: tuple[str, ...]) -> Json:
        path = str(path)
        if path in chain:
            cycle = " -> ".join([*chain[chain.index(path) :], path])
            raise InputError(f"{_INHERIT} and {_COPY} form a cycle: {cycle}")
        node: Json = self._written
        for key in path.split("."):
            if node == MISSING:
                break
            if not isinstance(node, dict) or key not in node:
                raise InputError(f"{place}: {directive} names {path}, which is not in the configuration")
            node = node[key]
        if directive == _INHERIT and node != MISSING:
            self.moved.add(path)
        return self.expand(node, path, (*chain, path))


def _merged(base: Json, own: Json, written: Json) -> Json:
    """Merge `own` over `base`, less the inherited keys that `written` deletes at any depth."""
    if not (isinstance(base, dict) and isinstance(own, dict)):
        return base if own == MISSING else own
    written = written if isinstance(written, dict) else {}
    unwanted = _deleted_by(written)
    kept = {key: value for key, value in base.items() if key not in unwanted}
    return kept | {
        key: _merged(kept.get(key, MISSING), value, written.get(key)) for key, value in own.items()
    }


def _deleted_by(node: dict[str, Json], place: str = "") -> set[str]:
    listed = node.get(_DELETE) or ""
    if not isinstance(listed, str):
        raise InputError(f'{place}: {_DELETE} takes names with commas between them, such as "a, b"')
    return {name.strip() for name in listed.split(",")} - {""}
