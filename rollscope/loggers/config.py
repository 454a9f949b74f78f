"""Hyperparameters as plain values, which every destination stores in the same way."""

import enum
import math
from collections.abc import Mapping
from typing import Any

from rollscope.core.settings import unpacked
from rollscope.loggers.names import encodable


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
