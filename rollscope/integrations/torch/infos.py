"""Reads the numbers in the `info`s of a rollout, in the layouts of Gymnasium's vector envs."""

from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple

import numpy as np
import torch

from rollscope.integrations.torch.tensors import Array, Arrays, concatenated, copied, on_host

Info = Mapping[str, object] | list[Mapping[str, object] | None]
"""One dict with an array for each key, or a dict for each env."""
_Envs = int | Array | None
"""One env's index, a mask of the envs, or None for all."""

_OF_THE_FINAL_STEP = ("final_info", "final_obs", "final_observation", "terminal_observation")
_BOOKKEEPING = ("episode/l", "episode/t", "TimeLimit.truncated")


class Table(NamedTuple):
    """One key's `[time, env]` values, and where it was given."""

    values: np.ndarray
    is_given: np.ndarray

    def filled(self) -> np.ndarray:
        """Give floats, with NaN where the key was absent."""
        return np.where(self.is_given, self.values, np.nan).astype(np.float32)


class Infos:
    """The `info`s of one rollout.

    Attributes:
        has_final_step: Whether any held an episode's last observation or info, as only those of envs that
            reset on the same step do.
    """

    def __init__(self) -> None:
        self.has_final_step = False
        self._entries: defaultdict[str, list[tuple[int, _Envs, Array]]] = defaultdict(list)

    def add(self, time: int, info: Info, prefix: str = "", envs: _Envs = None) -> None:
        if not isinstance(info, Mapping):
            for env, each in enumerate(info):
                self.add(time, each or {}, prefix, env)
            return
        for key, value in info.items():
            name = str(key).strip("/")
            self.has_final_step |= name in _OF_THE_FINAL_STEP
            if name.startswith("_") or name in _OF_THE_FINAL_STEP or prefix + name in _BOOKKEEPING:
                continue
            own = info.get(f"_{key}", envs)
            if isinstance(value, Mapping):
                self.add(time, value, f"{prefix}{name}/", own)
            elif _is_number_or_vector(value):
                where = own if isinstance(own, int) else copied(own)
                self._entries[prefix + name].append((time, where, copied(value).reshape(-1)))
        # It goes last, so that it overrides what the reset that followed put under the same keys.
        if (final := info.get("final_info")) is not None:
            self.add(time, final, prefix, info.get("_final_info", envs))  # type: ignore[arg-type]

    def read(self, length: int, envs: int) -> tuple[dict[str, Table], Arrays]:
        """Give a table for each key that goes by env, and the loose values of the others."""
        tables, loose = {}, {}
        for key, entries in self._entries.items():
            values, start = concatenated(key, [row for *_, row in entries]), 0
            if any(len(row) != (1 if isinstance(where, int) else envs) for _, where, row in entries):
                loose[key] = values
                continue
            tables[key] = table = Table(
                np.zeros((length, envs), values.dtype), np.zeros((length, envs), bool)
            )
            for time, where, row in entries:
                own, start = values[start : start + len(row)], start + len(row)
                if not isinstance(where, int):
                    where = np.s_[:] if where is None else on_host(key, where).astype(bool)
                table.values[time, where] = own[0 if isinstance(where, int) else where]
                table.is_given[time, where] = True
        return tables, loose


def _is_number_or_vector(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic | Real):
        array = np.asarray(value)  # an integer of over 64 bits, such as a seed, becomes an object
        return array.dtype.kind in "biuf" and array.ndim <= 1
    return isinstance(value, torch.Tensor) and value.ndim <= 1
