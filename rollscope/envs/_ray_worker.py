"""One Ray actor's share of the envs, and the actors that take its place."""

import logging
import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from rollscope.envs import _stepper
from rollscope.envs._ray_cluster import ray
from rollscope.envs.vector import Outcome

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorClass

ray.cloudpickle.register_pickle_by_value(_stepper)

_log = logging.getLogger("rollscope")


@dataclass(frozen=True)
class Supervision:
    timeout: float
    start_timeout: float
    restarts: int
    actor_class: "ActorClass"


def actor_class(options: Mapping[str, object]) -> "ActorClass":
    # Ray must not restart an actor by itself: new envs would then carry on the old ones' episodes.
    return ray.remote(**{"scheduling_strategy": "SPREAD", **options, "max_restarts": 0})(_stepper.Stepper)


class Worker:
    """It is up, or starting, or given up on. An actor that fails is killed, so no late answer can arrive.

    Attributes:
        reply: The call that is under way: a step if it is up, a reset if it is starting.
        losses: Counts, for all time.
    """

    def __init__(
        self,
        name: str,
        arguments: _stepper.StepperArguments,
        blank: Outcome,
        seed: tuple[int, int],
        supervision: Supervision,
    ) -> None:
        self.name, self._arguments, self._supervision = name, arguments, supervision
        self._seeds = np.random.default_rng(seed)
        nobody, everybody = np.zeros_like(blank.ended), np.ones_like(blank.ended)
        self._absent = blank.replace(valid=nobody, ended=everybody, abandoned=everybody)
        self._obs, self._mid_episode = blank.obs, nobody
        self.up, self.last_failure, self._failures_in_a_row = False, "", 0
        self.losses: Counter[str] = Counter()
        self.reply: ObjectRef | None = None
        self.deadline = math.inf
        self._actor = self._new_actor()

    @property
    def given_up(self) -> bool:
        return self._actor is None

    def send_reset(self) -> None:
        if not self.given_up:
            self.up, self._mid_episode = False, np.zeros_like(self._mid_episode)
            self.reply = self._actor.reset.remote(int(self._seeds.integers(2**30)))
            self.deadline = time.monotonic() + self._supervision.start_timeout

    def send_step(self, action: Any) -> None:
        self.reply = self._actor.step.remote(action)
        self.deadline = time.monotonic() + self._supervision.timeout

    def receive(self, answered: bool) -> Outcome | None:
        """Give the outcome of the worker's step, if it has made one."""
        if not answered:
            if time.monotonic() >= self.deadline:
                limit = self._supervision.timeout if self.up else self._supervision.start_timeout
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
        outcome = Outcome(**answer, abandoned=np.zeros_like(self._mid_episode))
        valid = np.ones_like(outcome.ended) if outcome.valid is None else outcome.valid
        self._obs, self._mid_episode = outcome.obs, valid & ~outcome.ended
        if outcome.ended.any():
            self._failures_in_a_row = 0
        return outcome.replace(valid=valid)

    def absent(self) -> Outcome:
        """Make an invalid step that drops any open episode. `obs` is new if the worker has just come up."""
        return self._absent.replace(obs=self._obs, final_obs=self._obs)

    def send_close(self) -> "ObjectRef | None":
        return self._actor.close.remote() if self.up else None

    def kill(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
        self._actor, self.reply, self.up = None, None, False

    def _new_actor(self) -> Any:
        return self._supervision.actor_class.remote(*self._arguments)

    def _fail(self, kind: str, what: str) -> None:
        lost = int(self._mid_episode.sum())
        self.losses.update({kind: 1, "episodes_lost": lost})
        self.last_failure = f"{self.name} {what}"
        self._failures_in_a_row += 1
        self.kill()
        if self._failures_in_a_row <= self._supervision.restarts:
            self._actor = self._new_actor()
            self.send_reset()
        fate = "is not replaced" if self.given_up else "is being replaced"
        _log.warning("%s\nIt lost %d open episodes, and %s.", self.last_failure, lost, fate)


def joined(outcomes: list[Outcome]) -> Outcome:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *outcomes)
