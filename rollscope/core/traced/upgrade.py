"""Reads the carries of earlier formats. Their layouts are spelt out, so that none follows later changes."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

Path = tuple[str, ...]
Arrays = dict[Path, np.ndarray]

_SLOTS = 64
_CHECKS = (
    "NonFinite",
    "FirstRatioError",
    "KlSpike",
    "EntropyCollapse",
    "CriticExplainsNothing",
    "ExplodingGradients",
    "VanishingGradients",
    "DormantUnits",
)
_LATCHES = (
    *("nonfinite", "first_ratio_error", "kl_spike", "entropy_collapse", "critic_explains_nothing"),
    *("exploding_gradients", "vanishing_gradients", "dormant_units", "observation_constant"),
    *("params_unchanged", "updates_misapplied", "negative_rate", "zero_rate", "zero_updates"),
)
_AUDITS = (
    *("env_never_resets", "action_ignored", "observation_scale", "random_key_reused", "log_prob_mismatch"),
    *("advantage_mismatch", "time_limit_as_terminal", "value_target_mismatch", "actor_loss_mismatch"),
    *("critic_loss_mismatch", "entropy_sign"),
)
_HEALTH_OF_FORMAT_3: dict[str, np.ndarray | np.generic] = {
    "origin": np.uint32(1),
    "tick": np.uint32(0),
    "progress": np.zeros((2, 6), np.float32),
    "first_value": np.float32(np.nan),
    "first_entropy": np.float32(np.nan),
    "truncations": np.zeros(3, np.int32),
    "coordinates": np.full(64, np.nan, np.float32),
    "update_sum": np.zeros(64, np.float32),
}


def upgraded_carry(arrays: Mapping[Path, np.ndarray]) -> Arrays:
    """Bring a carry of any format, by path, to format 3. Seeds lead each array."""
    return _from_format_2(_from_format_1(arrays))


def _from_format_1(arrays: Mapping[Path, np.ndarray]) -> Arrays:
    upgraded = dict(arrays)
    by_callback: dict[str, Arrays] = defaultdict(dict)
    for path, array in arrays.items():
        if path[0] == "callbacks" and len(path) > 2:
            by_callback[path[1]][path[2:]] = array

    def take(name: str, *path: str) -> np.ndarray:
        return upgraded.pop(("callbacks", name, *path))

    for name, own in by_callback.items():
        kind, mark, number = name.partition("#")
        if kind == "Episodes" and ("open", "totals") in own:
            totals, counts, length = (take(name, "open", field) for field in ("totals", "counts", "length"))
            sums = np.stack(
                [np.concatenate([length[..., None, :], x], axis=-2) for x in (totals, counts)], -3
            )
            upgraded["callbacks", name, "open", "sums"] = sums
            upgraded["callbacks", name, "open", "errors"] = np.zeros_like(sums)
        elif kind == "Tasks" and ("totals",) in own:  # a second copy of what `Episodes` holds
            for path in own:
                take(name, *path)
        elif kind in _CHECKS and own.keys() & {("began",), ("reported",)}:
            health = ("callbacks", f"Health{mark}{number}")
            seeds = next(iter(own.values())).shape
            latch = upgraded.setdefault((*health, "latch"), np.full((*seeds, 3, _SLOTS), -1, np.int32))
            if kind == "NonFinite":
                fired, last_bad = (np.maximum(take(name, field), -1) for field in ("began", "seen"))
                last_good = last_bad
            else:
                last_good, last_bad = take(name, "last_good"), take(name, "last_bad")
                fired = np.where(take(name, "reported"), last_bad, -1)
            latch[..., _CHECKS.index(kind)] = np.stack([last_good, last_bad, fired], axis=-1)
            if kind == "EntropyCollapse":
                upgraded[*health, "first_entropy"] = take(name, "memory", "first")
                upgraded[*health, "action_dimensions"] = take(name, "memory", "dimensions")
    return upgraded


def _from_format_2(arrays: Arrays) -> Arrays:
    """Move the latches of `Health` into its host's `memory`, as JSON, and drop the sums of its audits."""
    upgraded = dict(arrays)
    for path, latch in arrays.items():
        if path[0] != "callbacks" or path[2:] != ("latch",) or path[1].partition("#")[0] != "Health":
            continue
        own = {each[2]: upgraded.pop(each) for each in arrays if each[:2] == path[:2]}
        for name, fresh in _HEALTH_OF_FORMAT_3.items():
            upgraded[*path[:2], name] = own.get(name, np.tile(fresh, (*latch.shape[:-2], *[1] * fresh.ndim)))
        memory = {}
        for run, slots in enumerate(np.reshape(latch, (-1, 3, _SLOTS))):
            latches = dict(zip(_LATCHES, slots.T.tolist(), strict=False))
            bugs = ["params_not_updated"] * (latches.pop("updates_misapplied")[2] >= 0)
            memory[f"{run}:1"] = {"latches": latches, "bugs": bugs}
        upgraded[*path[:2], "memory"] = np.array(json.dumps(memory))
    return upgraded


def with_fired_audits(memory: dict[str, Any], summary: Mapping[str, Any]) -> dict[str, Any]:
    """Latch the alarms of format 2's audits, which only the state of the trainer's `HealthSummary` names."""
    groups = summary.get("histories", {}).get("groups", {}).values()
    seeds = [seed for group in groups for seed in group["seeds"].values()]
    for run, seed in zip(memory.values(), seeds, strict=False):
        run["bugs"] += [alarm for alarm in seed["alarms"] if alarm in _AUDITS]
    return memory
