"""The logged keys that findings read, and the few numbers that they make of the keys of layers."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

RETURN = "episode/return"
EVAL_RETURN = "eval/episode/return"
ACTION = "rollout_batch/action"
LENGTH = "episode/length/mean"
TRUNCATED = "episode/truncated_rate"
RATE = "learning_rate"
KL = "policy/approx_kl/mean"
CLIPPED = "losses/clipping_fraction/mean"
ENTROPY = "policy/entropy/mean"
CRITIC_LOSS = "losses/critic/mean"
GRAD_NORM = "grad_norm/mean"
GRAD_SPREAD = "grad_norm/std"

# These stand for several keys each.
UPDATE_RATIO = "layers/*/update_ratio"
ACTOR_GRAD = "layers/*actor*/grad_norm"
CRITIC_GRAD = "layers/*critic*/grad_norm"
PARTS_SPREAD = "episode/return/*/std"

_PLAIN = {
    *(f"{name}/{each}" for name in (RETURN, EVAL_RETURN) for each in ("mean", "std", "min", "max")),
    *(f"{ACTION}/{each}" for each in ("mean", "std", "p0", "p100")),
    *(LENGTH, TRUNCATED, RATE, KL, CLIPPED, ENTROPY, CRITIC_LOSS, GRAD_NORM, GRAD_SPREAD),
}
_PATTERNS = {
    RATE: r"learning_rate/.*",
    UPDATE_RATIO: r"layers/.*/update_ratio",
    CRITIC_GRAD: r"layers/(.*[/_])?(critic|value|vf)([/_].*)?/grad_norm",
    ACTOR_GRAD: r"layers/(.*[/_])?(actor|policy|action|pi)([/_].*)?/grad_norm",
    PARTS_SPREAD: r"episode/return/.*/std",
}


def watched(scalars: Mapping[str, float]) -> dict[str, float]:
    """Pick the finite values of one record that a finding may read."""
    groups = defaultdict(list)
    for key, name in _names_of(tuple(scalars)):
        if math.isfinite(scalars[key]):
            groups[name].append(scalars[key])
    return {name: _pooled(name, values) for name, values in groups.items()}


@lru_cache(maxsize=16)
def _names_of(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """Pair each watched key with its name in a history. A run's records have few sets of keys."""
    named = ((key, key if key in _PLAIN else _pattern_of(key)) for key in keys)
    return [(key, name) for key, name in named if name]


def _pattern_of(key: str) -> str | None:
    return next((name for name, pattern in _PATTERNS.items() if re.fullmatch(pattern, key, re.I)), None)


def _pooled(name: str, values: list[float]) -> float:
    if len(values) == 1:
        return values[0]
    if name == RATE:  # a run learns slowly only if all of its rates are low
        return max(values)
    if name != UPDATE_RATIO:
        return math.hypot(*values)
    # Frozen arrays have no ratio, and biases, which start at zero, a large one at any learning rate.
    moving = sorted(filter(None, values)) or [0.0]
    return moving[len(moving) // 4]
