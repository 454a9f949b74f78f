"""Reads the numbers in the `info`s of a rollout, in the layouts of Gymnasium's vector envs."""

from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple

import numpy as np
import torch

from rollscope.integrations.torch.tensors import Array, concatenated, copied, on_host

Info = Mapping[str, object] | list[Mapping[str, object] | None]
"""One dict with an array for each key, or a dict for each env."""

_OF_THE_FINAL_STEP = ("final_info", "final_obs", "final_observation", "terminal_observation")
_BOOKKEEPING = ("episode/l", "episode/t", "TimeLimit.truncated")


class _Entry(NamedTuple):
    """A key's values at one step. `envs` is one env's index, a mask of the envs, or None for all."""

    time: int
    values: Array
    envs: int | Array | None


class Infos:
    """The `info`s of one rollout.

    Attributes:
        has_final_step: Whether any held an episode's last observation or info, as only those of envs that
            reset on the same step do.
    """

    def __init__(self) -> None:
        self.has_final_step = False
        self._entries: defaultdict[str, list[_Entry]] = defaultdict(list)

    def add(self, time: int, info: Info, prefix: str = "", envs: int | Array | None = None) -> None:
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
            elif (values := _numbers(value)) is not None:
                mask = copied(own) if isinstance(own, Array) else own
                self._entries[prefix + name].append(_Entry(time, values, mask))
        # It goes last, so that it overrides what the reset that followed put under the same keys.
        if (final := info.get("final_info")) is not None:
            self.add(time, final, prefix, info.get("_final_info", envs))  # type: ignore[arg-type]

    def read(self, length: int, envs: int) -> tuple[dict[str, np.ma.MaskedArray], dict[str, np.ndarray]]:
        """Give a `[time, env]` table for each key that goes by env, and the loose values of the others."""
        tables, loose = {}, {}
        for key, entries in self._entries.items():
            values = concatenated(key, [entry.values for entry in entries])
            sizes = [1 if isinstance(entry.envs, int) else envs for entry in entries]
            if sizes != [len(entry.values) for entry in entries]:
                loose[key] = values
                continue
            table, is_absent = np.zeros((length, envs), values.dtype), np.ones((length, envs), bool)
            for (time, _, where), row in zip(entries, np.split(values, np.cumsum(sizes)), strict=False):
                if isinstance(where, int):
                    table[time, where], is_absent[time, where] = row[0], False
                else:
                    chosen = slice(None) if where is None else on_host(key, where).astype(bool)
                    table[time, chosen], is_absent[time, chosen] = row[chosen], False
            tables[key] = np.ma.MaskedArray(table, is_absent)
        return tables, loose


def _numbers(value: object) -> Array | None:
    """Copy a number or a vector of them, as a vector."""
    if isinstance(value, Real | np.generic):
        value = np.asarray(value)
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        return copied(value).reshape(-1) if value.ndim <= 1 else None
    return None
