"""Resolve `${...}`, and report every value that is unset in one error."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import (
    InterpolationResolutionError,
    InterpolationToMissingValueError,
    MissingMandatoryValue,
)

from rollscope.core.errors import InputError

_UNSET = "Missing mandatory value (???)"


def interpolate(values: dict[str, Any]) -> dict[str, Any]:
    config = OmegaConf.create(values)
    places = defaultdict(list)
    for place, cause in _failures(config, ""):
        places[cause].append(place)
    if places:
        lines = (f"\n  {cause}: {', '.join(found)}" for cause, found in places.items())
        raise InputError(f"some values are unset. Give them in env.yaml, or as key=value:{''.join(lines)}")
    resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return resolved


def _failures(node: DictConfig | ListConfig, place: str) -> Iterator[tuple[str, str]]:
    keys: Any = range(len(node)) if isinstance(node, ListConfig) else node.keys()
    for key in keys:
        inner_place = f"{place}.{key}".lstrip(".")
        try:
            value = node[key]
        except InterpolationToMissingValueError:
            continue  # the value that it points to is reported
        except MissingMandatoryValue:
            yield inner_place, _UNSET
        except InterpolationResolutionError as error:
            yield inner_place, str(error).splitlines()[0]
        else:
            if OmegaConf.is_config(value) and not OmegaConf.is_interpolation(node, key):
                yield from _failures(value, inner_place)
