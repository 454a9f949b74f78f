"""Resolve `${...}` and Gym's directives, which move a node, copy it, or delete some of its keys."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, cast

from omegaconf import MISSING, DictConfig, ListConfig, OmegaConf, errors

from rollscope.core.errors import InputError
from rollscope.datasets.read.rows import Json
from rollscope.servers.config.schema import Settings

_INHERIT, _COPY, _DELETE = "_inherit_from", "_copy", "_delete_key"
_SHORT_FORM = re.compile(r"\$\{(inherit_from|copy):\s*([^{}]*?)\s*\}")


def resolve(written: Settings) -> Settings:
    """Apply the directives and then the interpolations. Report all values that are unset in one error."""
    expander = _Expander(written)
    expanded = cast(Settings, expander.expand(written, "", ()))
    for *parents, last in (path.split(".") for path in expander.moved):
        holder = expanded
        for key in parents:
            holder = inner if isinstance(inner := holder.get(key), dict) else {}
        holder.pop(last, None)

    config, places = OmegaConf.create(expanded), defaultdict(list)
    for place, cause in _unset(config, ""):
        places[cause].append(place)
    if places:
        lines = (f"\n  {cause}: {', '.join(found)}" for cause, found in places.items())
        raise InputError(f"some values are unset. Give them in env.yaml, or as key=value:{''.join(lines)}")
    return cast(Settings, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def _unset(node: DictConfig | ListConfig, place: str) -> Iterator[tuple[str, str]]:
    """Yield the place of each value that cannot be resolved, with the cause."""
    keys: Iterable[Any] = range(len(node)) if isinstance(node, ListConfig) else node.keys()
    for key in keys:
        inner_place = f"{place}.{key}".lstrip(".")
        try:
            value = node[key]
        except errors.InterpolationToMissingValueError:
            continue  # the value that it points to is reported
        except errors.MissingMandatoryValue:
            yield inner_place, "Missing mandatory value (???)"
        except errors.InterpolationResolutionError as error:
            yield inner_place, str(error).splitlines()[0]
        else:
            if OmegaConf.is_config(value) and not OmegaConf.is_interpolation(node, key):
                yield from _unset(value, inner_place)


class _Expander:
    """Applies the directives. It reads their sources as written, so the order of the keys does not matter."""

    def __init__(self, written: Settings) -> None:
        self._written = written
        self.moved: set[str] = set()

    def expand(self, node: Json, place: str, chain: tuple[str, ...]) -> Json:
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
    return kept | {key: _merged(kept.get(key, MISSING), own[key], written.get(key)) for key in own}


def _deleted_by(node: dict[str, Json], place: str = "") -> set[str]:
    listed = node.get(_DELETE) or ""
    if not isinstance(listed, str):
        raise InputError(f'{place}: {_DELETE} takes names with commas between them, such as "a, b"')
    return {name.strip() for name in listed.split(",")} - {""}
