"""Follows one call of `learn`. Importing this imports PyTorch."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.logger import KVWriter
from stable_baselines3.common.type_aliases import MaybeCallback

from rollscope.callbacks.episodes.finished import Episode
from rollscope.core.levels import Level
from rollscope.integrations.sb3.episodes import TRUNCATED, EpisodeCounter, numbers_in
from rollscope.integrations.sb3.model import coverage_of, minibatch_of, translated, weights_of
from rollscope.integrations.shared.calls import Variables, after_each_batch, wrapped
from rollscope.integrations.shared.coverage import OFF_POLICY, SB3
from rollscope.integrations.shared.relay import READS_OBS, READS_PARAMS, READS_SAMPLES, Relay
from rollscope.integrations.torch.env_steps import EnvSteps
from rollscope.integrations.torch.minibatches import Minibatches
from rollscope.integrations.torch.network import Network
from rollscope.integrations.torch.tensors import copied
from rollscope.reducers.tree import Tree

OFF_POLICY_STEPS = 1024
"""Env steps that count as one update where the algorithm learns at almost every step."""

_EVAL_KEYS = {
    "eval/mean_reward": "eval/episode/return/mean",
    "eval/mean_ep_length": "eval/episode/length/mean",
}
_ESTIMATES = {
    "log_prob": "log_probs",
    "value": "values",
    "value_target": "returns",
    "advantage": "advantages",
}
_DELAYED = ("train/actor_loss", "train/ent_coef_loss")  # SBX records 0 where it skips the actor's update


def with_callback(ours: BaseCallback, theirs: MaybeCallback) -> BaseCallback:
    """Join ours to whatever `learn` was given: nothing, a callback, a list of them or a function."""
    if not isinstance(theirs, list):
        theirs = [theirs if isinstance(theirs, BaseCallback) else ConvertCallback(theirs)]
    return CallbackList([ours, *theirs])


class UpdateCallback(BaseCallback):
    """Reports each rollout together with the learning that followed it.

    No hook follows that learning, so the report waits for the next rollout's start or the end of training.
    """

    def __init__(self, relay: Relay) -> None:
        super().__init__()
        self._relay, self._steps, self._minibatches = relay, EnvSteps("same_step"), Minibatches()
        self._network: Network | None = None
        self._undo = ExitStack()
        self._start_update()

    def close(self) -> None:
        """Report the last steps and leave the model as it was, even when `learn` raised."""
        with self._undo:
            if self._steps.steps:
                self._update()

    def _start_update(self) -> None:
        self._acting: dict[str, list[Tree]] = {"obs": [], "action": []}
        self._estimates: Variables = {}  # the buffer's, once a rollout is complete
        self._episodes: list[Episode] = []
        self._env_metrics: defaultdict[str, list[float]] = defaultdict(list)
        self._dumped: dict[str, float] = {}
        self._steps.steps.clear()

    def _on_training_start(self) -> None:
        model, undo = self.model, self._undo
        self._is_off_policy = coverage_of(model) is OFF_POLICY
        self._delayed = _DELAYED if getattr(model, "policy_delay", 1) > 1 else ()
        self._buffer = vars(model).get("rollout_buffer")
        self._counter = EpisodeCounter(self.training_env, under_way=self.num_timesteps > 0)
        self.logger.output_formats.append(writer := _Listener(self._on_dump))
        undo.callback(self.logger.output_formats.remove, writer)
        if coverage_of(model) is SB3:
            network = Network(model.policy, [model.policy.optimizer], self._relay.metrics.level)
            self._network = undo.enter_context(closing(network))
            if self._relay.wants(Level.LOSSES | READS_SAMPLES):
                undo.enter_context(wrapped(self._buffer, get=after_each_batch(self._on_gradient_step)))

    def _on_rollout_start(self) -> None:
        if self._estimates:
            self._update()

    def _on_step(self) -> bool:
        relay, model, latest = self._relay, self.model, self.logger.name_to_value
        self._dumped |= {key: float(latest[key]) for key in self._delayed if latest.get(key)}
        if self._is_off_policy and len(self._steps.steps) * model.n_envs >= OFF_POLICY_STEPS:
            self._update()
        dones, infos = self.locals["dones"], self.locals["infos"]
        normalizer = model.get_vec_normalize_env()
        rewards = self.locals["rewards"] if normalizer is None else normalizer.get_original_reward()
        truncated = dones & np.array([bool(info.get(TRUNCATED)) for info in infos])
        self._steps.add(rewards, dones & ~truncated, truncated, None)
        self._acting["obs"].append(copied(model._last_obs) if relay.wants(READS_OBS) else None)
        self._acting["action"].append(copied(self.locals["actions"]))
        self._episodes += self._counter.step(rewards, dones, infos)
        for info in infos if relay.wants(Level.ENV_METRICS) else ():
            for name, value in numbers_in(info).items():
                self._env_metrics[name].append(value)
        self._end = self.num_timesteps
        return relay.reporter.stop_reason is None

    def _on_rollout_end(self) -> None:
        if self._network:
            self._network.activations.start()
        if not self._is_off_policy:
            self._estimates = {ours: getattr(self._buffer, name).copy() for ours, name in _ESTIMATES.items()}

    def _on_gradient_step(self, loop: Variables) -> None:
        if self._network and (fields := minibatch_of(loop)):
            fields = fields if self._relay.wants(READS_SAMPLES) else {"losses": fields["losses"]}
            self._minibatches.add({**fields, "learning_rate": self._network.learning_rate})

    def _on_dump(self, values: Variables) -> None:
        evaluation = {}
        for key, value in self._measured(values).items():
            if key.startswith("eval/"):
                evaluation[_EVAL_KEYS.get(key, key)] = value
            elif self._is_off_policy or not key.startswith("train/"):  # those were read one rollout ago
                self._dumped[key] = value
        self._relay.log(evaluation, self.num_timesteps)

    def _update(self) -> None:
        relay, episodes, env_metrics = self._relay, self._episodes, self._env_metrics
        recorded = self._dumped | self._measured(self.logger.name_to_value)
        signals: dict[str, Tree] = {}
        if self._estimates or self._is_off_policy:
            if relay.wants(Level.ROLLOUT_STATS | READS_OBS | READS_SAMPLES):
                signals["rollout"] = self._steps.take({**self._acting, **self._estimates})[0]
            if self._network:
                signals |= {"minibatch": self._minibatches.take(), **self._network.take()}
            elif relay.wants(READS_PARAMS):
                signals["params"] = weights_of(self.model)
        else:  # the rollout was cut short, so nothing was learnt from it
            recorded = {key: value for key, value in recorded.items() if not key.startswith("train/")}
        reduced = translated(self.model, recorded, has_kl=bool(self._minibatches.length))
        self._start_update()
        relay.update(self._end, reduced, episodes=episodes, env_metrics=env_metrics, **signals)

    def _measured(self, values: Variables) -> dict[str, float]:
        return {key: value for key, value in numbers_in(values).items() if value or key not in self._delayed}


class _Listener(KVWriter):
    """Sees the logger's values before each dump clears them."""

    def __init__(self, listen: Callable[[Variables], None]) -> None:
        self._listen = listen

    def write(self, key_values: Variables, key_excluded: object, step: int = 0) -> None:
        self._listen(key_values)

    def close(self) -> None:
        """There is nothing to let go of."""
