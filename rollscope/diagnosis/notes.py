"""What a run's rows have shown so far, which the watches share so that one can heed another."""

import math
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rollscope.diagnosis.stages.fits import SINGLE_PRECISION, precision

Row = Mapping[str, Any]
"""One signal in one update, as `callbacks/health/rows.py` measures it, with its `update` and `names`."""

SIXTEEN_BITS = "16 bits"
"""Among the paths that a loop gives, it says that the network has arrays of such floats."""

_SURE = 4
"""Standard errors. A gain that was once that clear stands until it is half as clear."""
_CATCHING_UP = 100
"""Within how many updates a critic's mean must reach that of its targets, at its pace so far."""
_NETWORKS = {"all": "", "actor": "actor|policy", "critic": "critic|value"}


class Notes(msgspec.Struct):
    """What the rows so far say of the run.

    Attributes:
        improved: The policy has got better. It may then have little entropy left, and its critic may lag.
        sparse: Few steps have any reward.
        constant_reward: That reward, and the updates, time and steps for which it is all the run has seen.
        cut: The networks, of `all`, `actor` and `critic`, that get no gradient at all. Where no names show
            the critic, `some` says that an array which may belong to it gets none.
        sixteen_bits: The network computes in 16 bits.
        ratio_looks: How often the first ratio was judged.
        rounding: The largest error of the first ratio that was put down to rounding.
        spike: The update and the size of a KL spike that has cost nothing so far.
        push: The size of the updates, or else the gradients, since the parameters were observed.
        fingerprint: Of the parameters as they were then.
    """

    improved: bool = False
    sparse: bool = False
    constant_reward: tuple[float, int, float, float] | None = None
    explained_variance: float = 1.0
    critic_moves: bool = False
    critic_catches_up: bool = False
    cut: tuple[str, ...] = ()
    continuous_dimensions: int | None = None
    policy_is_still: bool = False
    sixteen_bits: bool = False
    ratio_looks: int = 0
    rounding: float = 0.0
    spike: tuple[int, float] | None = None
    push: float = 0.0
    fingerprint: int = 0


class _Progress(NamedTuple):
    """Sums over some rollouts. `rewarded` counts the steps that have any reward."""

    updates: float
    steps: float
    reward: float
    squares: float
    rewarded: float
    ends: float


def _note_rollout(row: Row, notes: Notes) -> None:
    if "progress" not in row:
        return
    early, late = (_Progress(*sums) for sums in row["progress"])
    if early.steps > 0 and late.steps > 0:
        notes.improved = _has_improved(early, late, _SURE / 2 if notes.improved else _SURE)
        notes.sparse = late.rewarded / late.steps < 0.02
    if row.get("continuous_dimensions", math.nan) >= 0:
        notes.continuous_dimensions = int(row["continuous_dimensions"])
    _note_precision(row, notes, "acting")
    _note_critic(row, notes)

    # Only from a run's start, since a solved task may have one reward and one length too.
    earlier = (row["first_reward"], 0, 0, 0) if row["update"] == 0 else notes.constant_reward
    notes.constant_reward = None
    is_unbroken = earlier and earlier[:2] == (row["first_reward"], row["update"])
    if earlier and is_unbroken and math.isfinite(earlier[0]) and not row["other_rewards"]:
        reward, updates, time, steps = earlier
        if not (reward and row["lone_ends"]):
            notes.constant_reward = reward, updates + 1, time + row["length"], steps + row["steps"]


def _has_improved(early: _Progress, late: _Progress, errors: float) -> bool:
    """Say whether steps or episodes earn clearly more than at first, or rewarded episodes last longer."""

    def earns_more(first: float, last: float) -> bool:
        """Compare the mean rewards over these counts."""
        before, after = early.reward / first, late.reward / last
        variance = (
            max(early.squares / first - before**2, 0) / first + max(late.squares / last - after**2, 0) / last
        )
        return after - before > errors * math.sqrt(variance) + 0.1 * abs(before)

    if earns_more(early.steps, late.steps):
        return True
    if late.rewarded / late.steps <= 0.5:  # with a reward only at the end, longer episodes earn no more
        is_paid_once = all(0 < each.ends >= 0.99 * each.rewarded for each in (early, late))
        return is_paid_once and earns_more(early.ends, late.ends)
    fewer_ends = early.ends / early.steps - late.ends / late.steps
    # Episodes end more regularly than a Poisson process, whose deviation is an upper bound.
    luck = 0.75 * errors * math.sqrt(early.ends / early.steps**2 + late.ends / late.steps**2)
    return math.copysign(1, late.reward) * fewer_ends > luck and early.reward * late.reward > 0


def _note_critic(row: Row, notes: Notes) -> None:
    """Note the worst agent's explained variance, and whether the values are on their way to their targets."""
    agents = [sums for sums in row.get("critic", ()) if sums[0] > 0]
    if not agents or not math.isfinite(sum(map(sum, agents))):
        return
    notes.explained_variance, level, bias, deviation = 1.0, 0.0, 0.0, 0.0
    for count, *sums in agents:
        target, target_square, error, error_square = (each / count for each in sums)
        spread = max(target_square - target**2, 0)
        if spread > (0.05 * target) ** 2:  # once a task is solved, targets may leave nothing to explain
            notes.explained_variance = min(notes.explained_variance, 1 - (error_square - error**2) / spread)
        level, bias, deviation = level + target - error, bias + error, deviation + math.sqrt(spread)
    moved = level - row["first_value"]
    pace = moved / max(row["update"], 1)
    notes.critic_moves = abs(moved) > 0.02 * abs(bias)
    notes.critic_catches_up = _CATCHING_UP * pace * bias > bias**2 and abs(bias) > 0.3 * deviation


def _note_precision(row: Row, notes: Notes, name: str) -> None:
    """Note 16 bits, which show in the types, or else in the outputs where these were cast back."""
    if not notes.sixteen_bits and (row["update"] < 32 or not row["update"] % 32):
        outputs = (np.array(row.get(f"{name}/{index}", 0)) for index in (0, 1))
        notes.sixteen_bits = SIXTEEN_BITS in row["given"] or precision(*outputs) > SINGLE_PRECISION


def _note_minibatch(row: Row, notes: Notes) -> None:
    _note_precision(row, notes, "learning")
    if not math.isnan(kl := row.get("later_kl", math.nan)):
        notes.policy_is_still = kl < 1e-12


def _note_gradients(row: Row, notes: Notes) -> None:
    norms, networks = row["grad_norms"], _networks(row["names"])
    notes.cut = ()
    if 0 in norms:
        notes.cut = tuple(name for name, own in networks.items() if not any(norms[at] for at in own))
        notes.cut += ("some",) * ("critic" not in networks)
    # An off-policy loop may take gradients in vain.
    is_on_policy = not row["given"].isdisjoint(("minibatch.log_ratio", "rollout.log_prob"))
    push = sum(row.get("update_norms", norms if is_on_policy else ()))
    notes.push = push if 0 < push < math.inf else 0.0


@cache
def _networks(names: tuple[str, ...]) -> dict[str, list[int]]:
    """Give the indices of each network's arrays, as far as their names show."""
    found = {
        network: [at for at, name in enumerate(names) if re.search(words, name, re.IGNORECASE)]
        for network, words in _NETWORKS.items()
    }
    return {network: own for network, own in found.items() if own}


NOTE: dict[str, Callable[[Row, Notes], None]] = {
    "rollout": _note_rollout,
    "minibatch": _note_minibatch,
    "gradients": _note_gradients,
}
