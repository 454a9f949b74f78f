"""Returns, lengths and env metrics of whole episodes, however the rollouts cut them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from rollscope.core.callback import Callback, Signals
from rollscope.core.errors import InputError
from rollscope.core.records import HISTOGRAM_BINS
from rollscope.core.signals import WHOLE_ENV, Rollout, agent_flags, by_agent, time_and_envs
from rollscope.reducers.counter import Counter
from rollscope.reducers.episodes import OpenEpisodes, Recent, Reduction, advance
from rollscope.reducers.reducer import Last
from rollscope.reducers.stats import Field, Stats, Summary
from rollscope.reducers.tree import join, mask_for, named_arrays

FIELDS: tuple[Field, ...] = ("mean", "std", "min", "max")
_RESERVED = ("return", "length", "count", "total", "faulty", "truncated_rate")


def metric_key(name: str) -> str:
    """An env metric's key, kept apart from the built-in ones."""
    return join("episode/env" if name.split("/")[0] in (*_RESERVED, "") else "episode", name)


@dataclass(frozen=True)
class Track:
    """A per-step value, `[time, env]`, and how an episode reduces it."""

    values: jax.Array
    counted: jax.Array
    reduction: Reduction = "sum"


def reward_terms(rollout: Rollout) -> dict[str, Track]:
    """Each leaf of the reward, and each column of a leaf with more axes."""
    terms = {}
    for name, reward in named_arrays(rollout.reward).items():
        counted = (
            jnp.ones(reward.shape, bool) if rollout.valid is None else mask_for(name, reward, rollout.valid)
        )
        reward, counted = (array.reshape(*reward.shape[:2], -1) for array in (reward.astype(float), counted))
        for column in range(reward.shape[2]):
            own = join(name, str(column)) if reward.shape[2] > 1 else name
            terms[own] = Track(reward[..., column], counted[..., column])
    if len(terms) > 1:
        terms.pop(WHOLE_ENV, None)  # it repeats the agents' rewards
    return terms


def run_episodes(
    episodes: OpenEpisodes, rollout: Rollout, tracks: list[Track]
) -> tuple[OpenEpisodes, jax.Array, jax.Array, jax.Array]:
    """The episodes that stay open, then for every step: whether one ends, its length, and its totals."""
    done, _, valid = agent_flags(rollout)
    if done.shape[1:] != episodes.finished.shape:
        found, expected = done.shape[1:], episodes.finished.shape
        raise InputError(f"The rollout has {found} envs and agents, but `init` was given {expected}.")
    values = jnp.stack([track.values for track in tracks], axis=1)
    counted = jnp.stack([track.counted for track in tracks], axis=1)
    abandoned = None if rollout.abandoned is None else by_agent(rollout.abandoned).any(axis=-1)
    reductions = [track.reduction for track in tracks]
    episodes, ends = advance(episodes, values, counted, reductions, done, valid, abandoned)
    return episodes, ends.ended, ends.length, ends.totals


def no_episodes(rollout: Rollout, tracks: int) -> OpenEpisodes:
    return OpenEpisodes.start(tracks, time_and_envs(rollout)[1], agent_flags(rollout)[0].shape[2])


class EpisodeCarry(struct.PyTreeNode):
    open: OpenEpisodes
    total: Counter
    recent: dict[str, Recent]


class Episodes(Callback):
    """See `MetricsCallback` for the arguments."""

    needs = ("rollout",)

    def __init__(
        self,
        metrics: Mapping[str, Reduction | None] | None = None,
        policies: Mapping[str, str] | None = None,
        window: int = 0,
    ) -> None:
        self._metrics, self._policies, self._window = dict(metrics or {}), dict(policies or {}), window
        for pattern, reduction in self._metrics.items():
            if reduction not in (*get_args(Reduction), None):
                choices = ", ".join(get_args(Reduction))
                raise InputError(f"Unknown reduction {reduction!r} for {pattern!r}. Choose from: {choices}.")

    def init(self, signals: Signals) -> EpisodeCarry:
        rollout = signals.rollout
        episodes = no_episodes(rollout, len(reward_terms(rollout)) + len(self._metric_tracks(rollout)))
        recent = {}
        if self._window:
            values = self._finished(episodes, rollout)[1]
            recent = {key: Recent.empty(value[0, 0].size, self._window) for key, value in values.items()}
        return EpisodeCarry(episodes, Counter.of(0), recent)

    def observe(self, carry: EpisodeCarry, signals: Signals) -> tuple[EpisodeCarry, dict[str, Any]]:
        episodes, values, ended = self._finished(carry.open, signals.rollout)
        sound = ended & jnp.isfinite(values["episode/return"])
        total = carry.total + Counter.of(sound.sum())
        recent = {
            key: ring.add(values[key].astype(float).reshape(sound.size, -1).T, sound.ravel())
            for key, ring in carry.recent.items()
        }
        return EpisodeCarry(episodes, total, recent), {
            **{key: Stats(value, mask=sound, fields=FIELDS) for key, value in values.items()},
            "_faulty": Stats(ended & ~sound, only="sum"),
            "_total": Last(total),
            "_recent": Last(recent),
        }

    def summarize(self, window: Mapping[str, Any]) -> dict[str, Any]:
        if window["_total"] is None:  # no rollout since the last report
            return {}
        count = window["episode/return"].count
        values = {
            **window,
            "episode/count": count,
            "episode/total": window["_total"].exact(),
            "episode/faulty": round(window["_faulty"].sum) or None,
        }
        if count < self._window:
            for key, ring in window["_recent"].items():
                latest = np.asarray(ring.values)[:, self._window - ring.count :]
                values[key] = Summary.of(window[key].series, latest, HISTOGRAM_BINS)
        return values

    def _finished(
        self, episodes: OpenEpisodes, rollout: Rollout
    ) -> tuple[OpenEpisodes, dict[str, jax.Array], jax.Array]:
        """Each key's value at every step, of which those that end an episode count."""
        terms, metrics = reward_terms(rollout), self._metric_tracks(rollout)
        episodes, ended, length, totals = run_episodes(
            episodes, rollout, [*terms.values(), *metrics.values()]
        )
        returns = dict(zip(terms, totals, strict=False))
        values = {"episode/return": totals[: len(terms)].sum(axis=0), "episode/length": length}
        values.update({f"episode/return/{name}": total for name, total in returns.items() if name})
        values.update(zip(map(metric_key, metrics), totals[len(terms) :], strict=True))
        if rollout.truncated is not None:
            _, truncated, valid = agent_flags(rollout)
            values["episode/truncated_rate"] = (truncated & valid).any(axis=-1)
        by_policy = defaultdict(list)
        for agent, policy in self._policies.items():
            own = [total for name, total in returns.items() if f"{name}/".startswith(f"{agent}/")]
            if not own:
                raise InputError(f"`policies` names the agent {agent!r}, but the reward has {list(returns)}.")
            by_policy[f"episode/return/policy/{policy}"].append(sum(own))
        values.update({key: jnp.stack(agents, axis=-1) for key, agents in by_policy.items()})
        return episodes, values, ended

    def _metric_tracks(self, rollout: Rollout) -> dict[str, Track]:
        shape, tracks = time_and_envs(rollout), {}
        for name, metric in named_arrays(rollout.env_metrics).items():
            matches = (chosen for pattern, chosen in self._metrics.items() if fnmatchcase(name, pattern))
            reduction: Any = self._metrics.get(name, next(matches, "mean"))
            if reduction and metric.shape[:2] == shape and metric.size:
                counted = jnp.isfinite(metric)
                if rollout.valid is not None:
                    counted &= mask_for(name, metric, rollout.valid)
                metric, counted = (array.reshape(*shape, -1) for array in (metric.astype(float), counted))
                tracks[name] = Track(metric.mean(axis=2, where=counted), counted.any(axis=2), reduction)
        return tracks
