"""Returns, lengths and env metrics of whole episodes, however the rollouts cut them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from rollscope.callbacks.episodes.tasks import TableHolder, Tasks
from rollscope.callbacks.part import Part
from rollscope.core.callback import Host, Signals
from rollscope.core.errors import InputError
from rollscope.core.records import Record
from rollscope.core.signals.rollout import WHOLE_ENV, Rollout, agent_flags, by_agent, mask_of, time_and_envs
from rollscope.reducers.counter import Counter
from rollscope.reducers.episodes import OpenEpisodes, Recent, Reduction, advance
from rollscope.reducers.reducer import Last
from rollscope.reducers.stats import Field, Series, Stats, Summary
from rollscope.reducers.tree import Mask, Tree, join, mask_for, named_arrays

FIELDS: tuple[Field, ...] = ("mean", "std", "min", "max")
_COUNTS = ("episode/count", "episode/total", "episode/faulty")
_RESERVED = ("return", "length", "count", "total", "faulty", "truncated_rate")
REWARD_SUM = "reward_sum"
"""The name of the rewards' total, where the env's own score is the return."""
_SUCCESS = "episode/is_success"


def metric_key(name: str, reserved: tuple[str, ...] = ()) -> str:
    """Name an env metric's key so that it cannot clash with a built-in one."""
    return join("episode/env" if name.split("/")[0] in (*_RESERVED, *reserved, "") else "episode", name)


class Track(NamedTuple):
    """A per-step value, `[time, env]`, and how an episode reduces it."""

    values: jax.Array
    reduction: Reduction = "sum"


class EpisodeCarry(struct.PyTreeNode):
    """`open` has a series for the length, then one for each term of the reward and each env metric."""

    open: OpenEpisodes
    total: Counter
    recent: dict[str, Recent]


class Episodes(Part):
    """Counts episodes inside jit. `MetricsCallback` describes the arguments."""

    needs = ("rollout",)

    def __init__(
        self, metrics: Mapping[str, Reduction | None], policies: Mapping[str, str], window: int, tasks: Tasks
    ) -> None:
        self._metrics, self._policies, self._window, self._tasks = metrics, policies, window, tasks
        for pattern, reduction in metrics.items():
            if reduction not in (*get_args(Reduction), None):
                choices = ", ".join(get_args(Reduction))
                raise InputError(f"Unknown reduction {reduction!r} for {pattern!r}. Choose from: {choices}.")

    def init(self, signals: Signals) -> EpisodeCarry | None:
        rollout = signals.rollout
        series = 1 + len(_terms(rollout.reward)) + len(self._metric_tracks(rollout))
        episodes = OpenEpisodes.start(series, *agent_flags(rollout)[0].shape[1:])
        _, values, _ = self._run(episodes, rollout)
        if not (any(map(self._shows, values)) or any(map(self.keeps, _COUNTS)) or self._shows_tasks(rollout)):
            return None
        recent = {key: Recent.empty(value[0, 0].size, self._window) for key, value in values.items()}
        return EpisodeCarry(episodes, Counter.of(0), recent if self._window else {})

    def observe(
        self, carry: EpisodeCarry | None, signals: Signals
    ) -> tuple[EpisodeCarry | None, dict[str, object]]:
        if carry is None:
            return None, {}
        rollout = signals.rollout
        episodes, values, ended = self._run(carry.open, rollout)
        returns = values["episode/return"]
        if (earned := values.get(f"episode/{REWARD_SUM}")) is not None and rollout.episode_return is not None:
            returns = jnp.where(jnp.isfinite(earned), returns, jnp.nan)
        sound = ended & jnp.isfinite(returns)
        shown = {key: value for key, value in values.items() if self._shows(key)}
        recent = {
            key: ring.add(shown[key].astype(float).reshape(sound.size, -1).T, sound.ravel())
            for key, ring in carry.recent.items()
            if key in shown
        }
        total = carry.total + Counter.of(sound.sum())
        return EpisodeCarry(episodes, total, jax.tree.map(jnp.zeros_like, carry.recent) | recent), {
            **{key: Stats(value, mask=sound, fields=FIELDS) for key, value in shown.items()},
            **(self._tasks.measure(rollout, returns, sound) if self._shows_tasks(rollout) else {}),
            "_ended": Stats(returns, mask=ended),
            "_latest": Last((total, recent)),
        }

    def summarize(self, window: Mapping[str, Any]) -> dict[str, object]:
        if not window.get("_latest"):  # no rollout since the last report
            return {}
        (total, recent), ended = window["_latest"], window["_ended"]
        values = dict(window)
        values.update(zip(_COUNTS, (ended.count, total.exact(), ended.nonfinite or None), strict=True))
        if ended.count < self._window:
            for key in recent.keys() & window.keys():
                latest = np.asarray(recent[key].values)[:, self._window - recent[key].count :]
                values[key] = Summary.of(window[key].series, latest)
        if _SUCCESS in values:  # a NaN only means that the env did not say
            values[_SUCCESS] = replace(values[_SUCCESS], nonfinite=0)
        return values | (self._tasks.summarize(window) if "_tasks" in window else {})

    def on_start(self, reporter: Host) -> None:
        self._tables = TableHolder()

    def on_report(self, record: Record, reporter: Host) -> None:
        self._tables.hold_back(record)

    def on_end(self, reporter: Host) -> None:
        self._tables.release(reporter)

    def _shows(self, key: str) -> bool:
        only: Field | None = "mean" if key == "episode/truncated_rate" else None
        return any(
            map(self.keeps, Series(key, FIELDS, only, self.percentiles, self.histograms).logged_keys())
        )

    def _shows_tasks(self, rollout: Rollout) -> bool:
        return rollout.task_id is not None and any(map(self.keeps, self._tasks.logged_keys()))

    def _run(
        self, episodes: OpenEpisodes, rollout: Rollout
    ) -> tuple[OpenEpisodes, dict[str, jax.Array], jax.Array]:
        """Give the episodes that stay open, each key's value at every step, and the steps that end one."""
        done, truncated, valid = agent_flags(rollout)
        if done.shape[1:] != episodes.finished.shape:
            found, expected = done.shape[1:], episodes.finished.shape
            raise InputError(f"The rollout has {found} envs and agents, but `init` was given {expected}.")
        scores = _terms(rollout.episode_return)
        if scores:
            done &= truncated | ~jnp.isnan(jnp.stack(list(scores.values()))).all(axis=0)[..., None]
        terms, metrics = _terms(rollout.reward, rollout.valid), self._metric_tracks(rollout)
        tracks = [Track(valid.any(axis=-1).astype(float)), *map(Track, terms.values()), *metrics.values()]
        if len(tracks) != episodes.sums.shape[1]:
            raise InputError("The rollout has other reward terms or env metrics than `init` was given.")
        # A metric that is filtered out keeps its place in the carry, so that checkpoints fit any filter.
        needed = np.flatnonzero([True] * (1 + len(terms)) + list(map(self._shows, metrics)))
        steps = jnp.stack([tracks[row].values for row in needed])
        abandoned = by_agent(done & False if rollout.abandoned is None else rollout.abandoned).any(axis=-1)
        reductions, is_whole = tuple(tracks[row].reduction for row in needed), len(needed) == len(tracks)
        part = episodes if is_whole else episodes.only(needed)
        part, ended, totals = advance(part, steps, done, valid, abandoned, reductions, 1 + len(terms))
        episodes = part if is_whole else episodes.continued_by(part, needed)
        length, *rest = totals
        returns, reduced = dict(zip(terms, rest, strict=False)), iter(rest[len(terms) :])
        values = {"episode/length": length}
        if scores:
            values, returns = values | _with_total(f"episode/{REWARD_SUM}", returns), scores
        values = _with_total("episode/return", returns) | values
        values |= {key: next(reduced) if self._shows(key) else jnp.zeros_like(length) for key in metrics}
        if rollout.is_success is not None:
            values[_SUCCESS] = rollout.is_success.astype(float)
        if rollout.truncated is not None:
            values["episode/truncated_rate"] = (truncated & valid).any(axis=-1)
        return episodes, values | self._by_policy(returns), ended

    def _by_policy(self, returns: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        by_policy = defaultdict(list)
        for agent, policy in self._policies.items():
            own = [total for name, total in returns.items() if f"{name}/".startswith(f"{agent}/")]
            if not own:
                raise InputError(f"`policies` names the agent {agent!r}, but the reward has {list(returns)}.")
            by_policy[f"episode/return/policy/{policy}"].append(jnp.stack(own).sum(axis=0))
        return {key: jnp.stack(agents, axis=-1) for key, agents in by_policy.items()}

    def _metric_tracks(self, rollout: Rollout) -> dict[str, Track]:
        """Give each env metric by key, with NaN on a step that does not count."""
        shape, tracks = time_and_envs(rollout), {}
        reserved = () if rollout.episode_return is None else (REWARD_SUM,)
        for name, metric in named_arrays(rollout.env_metrics).items():
            matches = (chosen for pattern, chosen in self._metrics.items() if fnmatchcase(name, pattern))
            reduction = self._metrics.get(name, next(matches, "last" if name == "is_success" else "mean"))
            if reduction and metric.shape[:2] == shape and metric.size:
                metric = metric.astype(float)
                if rollout.valid is not None:
                    metric = jnp.where(
                        mask_for(name, metric.shape, mask_of(rollout, "env_metrics", metric)), metric, jnp.nan
                    )
                if metric.ndim > 2:
                    metric = metric.mean(axis=tuple(range(2, metric.ndim)), where=jnp.isfinite(metric))
                tracks[metric_key(name, reserved)] = Track(metric, reduction)
        return tracks


def _with_total(key: str, terms: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    parts = {f"{key}/{name}": term for name, term in terms.items() if name}
    return {key: jnp.stack(list(terms.values())).sum(axis=0), **parts}


def _terms(rewards: Tree, valid: Mask = None) -> dict[str, jax.Array]:
    """Split rewards into a `[time, env]` array for each leaf and column, with 0 where it does not count."""
    terms = {}
    for name, reward in named_arrays(rewards).items():
        if valid is not None:
            reward = jnp.where(mask_for(name, reward.shape, valid), reward, 0)
        reward = reward.astype(float).reshape(*reward.shape[:2], -1)
        for column in range(reward.shape[2]):
            terms[join(name, str(column)) if reward.shape[2] > 1 else name] = reward[..., column]
    if len(terms) > 1:
        terms.pop(WHOLE_ENV, None)  # it repeats the agents' rewards
    return terms
