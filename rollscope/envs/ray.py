"""Gymnasium envs, stepped by Ray actors that may be slow or die."""

import logging
import math
import numbers
import os
import time
from collections import Counter
from collections.abc import Mapping
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from rollscope.core.errors import InputError, checked_count, require
from rollscope.envs._adapting import blaming_options
from rollscope.envs.host import HostVector
from rollscope.envs.types import Action, Obs
from rollscope.envs.vector import Outcome, VectorEnv
from rollscope.local_ray import start_local_ray

if TYPE_CHECKING:
    import ray
else:  # first, since its extra brings Gymnasium too
    ray = require("ray", extra="ray")

from rollscope.envs import _stepper
from rollscope.envs.gymnasium import GymnasiumEnv

ray.cloudpickle.register_pickle_by_value(_stepper)

log = logging.getLogger("rollscope")

_LOSSES = ("died", "timed_out", "episodes_lost", "steps_lost")
_SECONDS_TO_CLOSE = 5


class RayEnv(GymnasiumEnv):
    """The env of `make("ray:<task>")`.

    It uses the cluster that this process has joined or that `RAY_ADDRESS` names, or else starts a local one.

    Args:
        workers: Actors, among which the envs are shared out.
        timeout: Seconds for one step of a worker's envs.
        start_timeout: Seconds for a worker to be placed, make its envs and reset them.
        restarts: How often in a row a worker is replaced. A finished episode starts the count again.
        actor_options: For Ray, such as `num_cpus` or `runtime_env`.
        **options: Those of the Gymnasium adapter.
    """

    _seconds_for_first_episode = 0.0  # an env that hangs or crashes must not take the driver with it

    def __init__(
        self,
        name: str,
        /,
        workers: int = 2,
        timeout: float = 60,
        start_timeout: float = 300,
        restarts: int = 3,
        actor_options: Mapping[str, object] | None = None,
        **options: Any,
    ) -> None:
        self.workers = checked_count("workers", workers)
        self.restarts = checked_count("restarts", restarts, least=0)
        self.timeout = _checked_seconds("timeout", timeout)
        self.start_timeout = _checked_seconds("start_timeout", start_timeout)
        with blaming_options(name, {"actor_options": actor_options}):
            # Ray must not restart an actor by itself: new envs would then carry on the old ones' episodes.
            placement = {"scheduling_strategy": "SPREAD", **(actor_options or {}), "max_restarts": 0}
            self.actor_class = ray.remote(**placement)(_stepper.Stepper)
        super().__init__(name, **options)

    def vectorized(self, num_envs: int, seed: int, *, render: bool = False) -> VectorEnv:
        if render:
            return super().vectorized(num_envs, seed, render=True)
        if not ray.is_initialized():
            connect = ray.init if os.environ.get("RAY_ADDRESS") else start_local_ray
            connect()
        return _RayVector(self, num_envs, seed)


class _Worker:
    """Steps one share of the envs in an actor. It is up, or starting, or given up on and without an actor.

    An actor that fails is killed, so that no late answer can arrive, and another takes its place.

    Attributes:
        reply: The call that is under way: a step if it is up, a reset if it is starting.
        losses: The counts of its failures and of what they cost.
    """

    actor: Any  # Ray makes its methods at run time

    def __init__(self, env: RayEnv, index: int, share: np.ndarray, seed: int) -> None:
        self.name, self.share, self._env = f"Worker {index} of {env.name}", share, env
        self._seeds, blank = np.random.default_rng((seed, index)), env.blank(len(share))
        nobody, everybody = np.zeros_like(blank.ended), np.ones_like(blank.ended)
        self._absent = blank.replace(valid=nobody, ended=everybody, abandoned=everybody)
        self._obs, self._mid_episode = blank.obs, nobody
        self.up, self.last_failure, self._failures_in_a_row = False, "", 0
        self.losses: Counter[str] = Counter()
        self.reply, self.deadline = None, math.inf
        self._new_actor()

    def send_reset(self) -> None:
        if self.actor is not None:
            self.up, self._mid_episode = False, np.zeros_like(self._mid_episode)
            self.reply = self.actor.reset.remote(int(self._seeds.integers(2**30)))
            self.deadline = time.monotonic() + self._env.start_timeout

    def send_step(self, action: Action) -> None:
        self.reply = self.actor.step.remote(jax.tree.map(itemgetter(self.share), action))
        self.deadline = time.monotonic() + self._env.timeout

    def receive(self, answered: bool) -> Outcome | None:
        """Return the outcome of the worker's step, if it has made one."""
        if not answered:
            if time.monotonic() >= self.deadline:
                limit = self._env.timeout if self.up else self._env.start_timeout
                self._fail("timed_out", f"did not {'answer' if self.up else 'start'} within {limit:g} s")
            return None
        try:
            answer = ray.get(self.reply)
        except ray.exceptions.RayError as error:
            self._fail("died", f"died: {error}")
            return None
        self.reply = None
        if not self.up:
            self.up, self._obs = True, answer
            return None
        outcome = Outcome(**answer | {"abandoned": np.zeros_like(self._mid_episode)})
        valid = np.ones_like(outcome.ended) if outcome.valid is None else outcome.valid
        self._obs, self._mid_episode = outcome.obs, np.logical_and(valid, ~outcome.ended)
        if outcome.ended.any():
            self._failures_in_a_row = 0
        return outcome.replace(valid=valid)

    def absent(self) -> Outcome:
        """Make an invalid step that drops any open episode. `obs` is new if the worker has just come up."""
        return self._absent.replace(obs=self._obs, final_obs=self._obs)

    def kill(self) -> None:
        if self.actor is not None:
            ray.kill(self.actor)
        self.actor, self.reply, self.up = None, None, False

    def _new_actor(self) -> None:
        self.actor = self._env.actor_class.remote(self._env.vector, len(self.share), self._env.metrics)

    def _fail(self, kind: str, what: str) -> None:
        lost = int(self._mid_episode.sum())
        self.losses.update({kind: 1, "episodes_lost": lost})
        self.last_failure = f"{self.name} {what}"
        self._failures_in_a_row += 1
        self.kill()
        if self._failures_in_a_row <= self._env.restarts:
            self._new_actor()
            self.send_reset()
        fate = "is not replaced" if self.actor is None else "is being replaced"
        log.warning("%s\nIt lost %d open episodes, and %s.", self.last_failure, lost, fate)


class _RayVector(HostVector):
    """Steps on without a worker that is away, and waits only when all are."""

    def __init__(self, env: RayEnv, num_envs: int, seed: int) -> None:
        shares = np.array_split(np.arange(num_envs), min(env.workers, num_envs))
        self._workers = [_Worker(env, index, share, seed) for index, share in enumerate(shares)]
        super().__init__(env, self._joined({}))

    def reset_on_host(self) -> Obs:
        for worker in self._workers:
            worker.send_reset()
        first_calls = {worker: worker.reply for worker in self._starting()}
        while waiting := [worker for worker, call in first_calls.items() if worker.reply is call]:
            _receive(waiting, wait_for=len(waiting))
        self._await_someone()
        return self._joined({}).obs

    def step_on_host(self, action: Action) -> Outcome:
        stepping = [worker for worker in self._workers if worker.up]
        for worker in stepping:
            worker.send_step(action)
        outcomes = _receive(self._starting(), wait_for=0)
        while waiting := [worker for worker in stepping if worker.up and worker not in outcomes]:
            outcomes |= _receive(waiting, wait_for=len(waiting))
        self._await_someone()
        for worker in set(self._workers) - set(outcomes):
            worker.losses["steps_lost"] += len(worker.share)
        return self._joined(outcomes)

    def status(self) -> dict[str, float]:
        losses = {f"workers/{kind}": sum(each.losses[kind] for each in self._workers) for kind in _LOSSES}
        return {"workers/up": sum(worker.up for worker in self._workers), **losses}

    def close_on_host(self) -> None:
        if not ray.is_initialized():  # the actors went with the cluster
            return
        if closing := [worker.actor.close.remote() for worker in self._workers if worker.up]:
            ray.wait(closing, num_returns=len(closing), timeout=_SECONDS_TO_CLOSE)
        for worker in self._workers:
            worker.kill()

    def _starting(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker.actor is not None and not worker.up]

    def _await_someone(self) -> None:
        """Wait until some worker is up, or the run would use up its steps on nothing."""
        while not any(worker.up for worker in self._workers):
            if not (starting := self._starting()):
                raise RuntimeError(f"No env worker is left. {self._workers[0].last_failure}")
            _receive(starting, wait_for=1)

    def _joined(self, outcomes: Mapping[_Worker, Outcome]) -> Outcome:
        shares = (outcomes.get(worker) or worker.absent() for worker in self._workers)
        return jax.tree.map(lambda *parts: np.concatenate(parts), *shares)


def _receive(workers: list[_Worker], wait_for: int) -> dict[_Worker, Outcome]:
    """Wait for so many answers, until the first of the deadlines at most. Then take all that are in."""
    calls, ready = [worker.reply for worker in workers], set()
    if wait_for:
        seconds = max(min(worker.deadline for worker in workers) - time.monotonic(), 0)
        ready = set(ray.wait(calls, num_returns=wait_for, timeout=seconds)[0])
    if wait_for < len(calls):
        ready = set(ray.wait(calls, num_returns=len(calls), timeout=0)[0])
    return {worker: outcome for worker in workers if (outcome := worker.receive(worker.reply in ready))}


def _checked_seconds(name: str, seconds: float) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not 0 < seconds < math.inf:
        raise InputError(f"`{name}` must be a number of seconds above 0, not {seconds!r}.")
    return float(seconds)
