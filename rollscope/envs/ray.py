"""Gymnasium envs, stepped by Ray actors that may be slow or die."""

import math
import numbers
import time
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from rollscope.core.errors import InputError, checked_count
from rollscope.envs._adapting import blaming_options
from rollscope.envs._ray_cluster import connect, ray
from rollscope.envs._ray_worker import Supervision, Worker, actor_class, joined
from rollscope.envs.gymnasium import GymnasiumEnv
from rollscope.envs.host import HostVector
from rollscope.envs.vector import BaseEnv, Outcome, VectorEnv

__all__ = ["make"]

_LOSSES = ("died", "timed_out", "episodes_lost", "steps_lost")
_SECONDS_TO_CLOSE = 5


def make(
    task: str,
    *,
    workers: int = 2,
    timeout: float = 60,
    start_timeout: float = 300,
    restarts: int = 3,
    actor_options: Mapping[str, object] | None = None,
    **options: Any,
) -> BaseEnv:
    """Make the env for `make("ray:<task>")`.

    Args:
        workers: Actors, among which the envs are shared out.
        timeout: Seconds for one step of a worker's envs.
        start_timeout: Seconds for a worker to be placed, make its envs and reset them.
        restarts: How often in a row a worker is replaced. A finished episode starts the count again.
        actor_options: For Ray, such as `num_cpus` or `runtime_env`.
        **options: Those of the Gymnasium adapter.
    """
    with blaming_options(f"ray:{task}", {"actor_options": actor_options}):
        actor = actor_class(actor_options or {})
    supervision = Supervision(
        _checked_seconds("timeout", timeout),
        _checked_seconds("start_timeout", start_timeout),
        checked_count("restarts", restarts, least=0),
        actor,
    )
    return _RayEnv(task, checked_count("workers", workers), supervision, options)


class _RayEnv(GymnasiumEnv):
    _seconds_for_first_episode = 0.0  # an env that hangs or crashes must not take the driver with it

    def __init__(self, task: str, workers: int, supervision: Supervision, options: dict[str, Any]) -> None:
        super().__init__("ray", task, **options)
        self._workers, self._supervision = workers, supervision

    def vectorized(self, num_envs: int, seed: int, *, render: bool = False) -> VectorEnv:
        if render:
            return super().vectorized(num_envs, seed, render=True)
        connect()
        shares = np.array_split(np.arange(num_envs), min(self._workers, num_envs))
        workers = [
            Worker(
                f"Worker {index} of {self.name}",
                self.stepper_arguments(len(share)),
                self.blank(len(share)),
                (seed, index),
                self._supervision,
            )
            for index, share in enumerate(shares)
        ]
        return _RayVector(self, num_envs, dict(zip(workers, shares, strict=True)))


class _RayVector(HostVector):
    """Steps go on without a worker that is away, and wait only when all are."""

    def __init__(self, env: BaseEnv, num_envs: int, shares: dict[Worker, np.ndarray]) -> None:
        self._shares, self._workers = shares, list(shares)
        super().__init__(env, num_envs, joined([worker.absent() for worker in shares]))

    def reset_on_host(self) -> Any:
        for worker in self._workers:
            worker.send_reset()
        first_calls = {worker: worker.reply for worker in self._workers if not worker.given_up}
        while waiting := [worker for worker, call in first_calls.items() if worker.reply is call]:
            self._receive(waiting, patiently=True)
        self._await_someone()
        return joined([worker.absent() for worker in self._workers]).obs

    def step_on_host(self, action: Any) -> Outcome:
        stepping = [worker for worker in self._workers if worker.up]
        starting = self._starting()
        for worker in stepping:
            worker.send_step(jax.tree.map(itemgetter(self._shares[worker]), action))
        outcomes = self._receive(starting, patiently=False)
        while waiting := [worker for worker in stepping if worker.up and worker not in outcomes]:
            outcomes |= self._receive(waiting, patiently=True)
        self._await_someone()
        for worker in set(self._workers) - set(outcomes):
            worker.losses["steps_lost"] += len(self._shares[worker])
        return joined([outcomes.get(worker) or worker.absent() for worker in self._workers])

    def status(self) -> dict[str, float]:
        losses = {f"workers/{kind}": sum(each.losses[kind] for each in self._workers) for kind in _LOSSES}
        return {"workers/up": sum(worker.up for worker in self._workers), **losses}

    def close_on_host(self) -> None:
        if not ray.is_initialized():  # the actors went with the cluster
            return
        if closing := [call for worker in self._workers if (call := worker.send_close())]:
            ray.wait(closing, num_returns=len(closing), timeout=_SECONDS_TO_CLOSE)
        for worker in self._workers:
            worker.kill()

    def _starting(self) -> list[Worker]:
        return [worker for worker in self._workers if not (worker.up or worker.given_up)]

    def _await_someone(self) -> None:
        """Wait until some worker is up, or the run would use up its steps on nothing."""
        while not any(worker.up for worker in self._workers):
            if not (starting := self._starting()):
                raise RuntimeError(f"No env worker is left. {self._workers[0].last_failure}")
            self._receive(starting, patiently=True, enough=1)

    def _receive(
        self, workers: list[Worker], *, patiently: bool, enough: int | None = None
    ) -> dict[Worker, Outcome]:
        """Take the answers that are in, or that come before the first of the deadlines."""
        if not workers:
            return {}
        seconds = max(min(worker.deadline for worker in workers) - time.monotonic(), 0) if patiently else 0
        calls = [worker.reply for worker in workers]
        if enough:
            ray.wait(calls, num_returns=enough, timeout=seconds)
        ready = set(ray.wait(calls, num_returns=len(calls), timeout=0 if enough else seconds)[0])
        received = {worker: worker.receive(worker.reply in ready) for worker in workers}
        return {worker: outcome for worker, outcome in received.items() if outcome}


def _checked_seconds(name: str, seconds: float) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not 0 < seconds < math.inf:
        raise InputError(f"`{name}` must be a number of seconds above 0, not {seconds!r}.")
    return float(seconds)
