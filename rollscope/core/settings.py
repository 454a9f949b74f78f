"""Hyperparameters in the many objects that people keep them in."""

import dataclasses
import enum
import math
from argparse import Namespace
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from rollscope.core.wording import encodable


def unpacked(value: Any) -> Any:
    """A config object's fields as a mapping or a list, and any other value as it is."""
    if isinstance(value, type):
        return value
    if type(value).__module__.startswith("omegaconf."):
        return _resolved(value)
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    for method in ("model_dump", "to_dict", "as_dict"):  # pydantic, ml_collections, wandb
        if callable(getattr(type(value), method, None)):
            return getattr(value, method)()
    return value


def plain(value: object) -> Any:
    """The value as strict JSON can hold it. What has no such form becomes its name or its text."""
    match value := unpacked(value):
        case enum.Enum():
            return value.name or str(value)
        case None | bool() | int():
            return value
        case float():
            return float(value) if math.isfinite(value) else str(value)
        case Mapping():
            return {encodable(str(key)): plain(child) for key, child in value.items()}
        case list() | tuple() | set() | frozenset():
            return [plain(child) for child in value]
        case type():
            return value.__name__
    if hasattr(value, "tolist"):  # NumPy and JAX
        return plain(value.tolist())
    return encodable(str(getattr(value, "__name__", value)))


def flattened(settings: Mapping[str, Any], separator: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, separator, f"{prefix}{key}{separator}")
        else:
            yield prefix + key, value


def _resolved(config: Any) -> Any:
    """An interpolation that cannot be resolved, such as Hydra's outside its job, stays as it was written."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    written: Any = OmegaConf.to_container(config)
    for key in written if isinstance(written, dict) else range(len(written)):
        try:
            written[key] = unpacked(config[key])
        except OmegaConfBaseException:
            continue
    return written
