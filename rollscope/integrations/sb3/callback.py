"""Follows one call of `learn`. Importing this imports PyTorch."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.logger import KVWriter

from rollscope.core.levels import Level
from rollscope.core.signals import Rollout
from rollscope.integrations.sb3.model import coverage_of, translated, weights_of
from rollscope.integrations.sb3.steps import EpisodeCounter, Steps, numbers_in
from rollscope.integrations.shared.coverage import OFF_POLICY, SB3_ON_POLICY
from rollscope.integrations.shared.relay import READS_PARAMS, Relay
from rollscope.integrations.torch.network import Network

OFF_POLICY_STEPS = 1024
"""Env steps that count as one update where the algorithm learns at almost every step."""

_EVAL_KEYS = {
    "eval/mean_reward": "eval/episode/return/mean",
    "eval/mean_ep_length": "eval/episode/length/mean",
}
_DELAYED = ("train/actor_loss", "train/ent_coef_loss")  # SBX records 0 where it skips the actor's update
_READS_ROLLOUTS = (
    Level.ACTOR_EXTRA | Level.CRITIC_EXTRA | Level.ROLLOUT_STATS | Level.ROLLOUT_OBS | Level.HEALTH
)


def with_callback(ours: BaseCallback, theirs: Any) -> BaseCallback:
    """Ours and whatever `learn` was given: nothing, a callback, a list of them or a function."""
    if not isinstance(theirs, list):
        theirs = [theirs if isinstance(theirs, BaseCallback) else ConvertCallback(theirs)]
    return CallbackList([ours, *theirs])


class UpdateCallback(BaseCallback):
    """Reports each rollout together with the learning that followed it.

    No hook follows that learning, so the report waits for the next rollout's start or the end of training.
    """

    def __init__(self, relay: Relay) -> None:
        super().__init__()
        self._relay = relay
        self._steps = Steps()
        self._estimates: dict[str, Any] | None = None  # the buffer's, once a rollout is complete
        self._dumped: dict[str, float] = {}
        self._network: Network | None = None
        self._undo = ExitStack()

    def close(self) -> None:
        """Report the last steps and leave the model as it was, even when `learn` raised."""
        with self._undo:
            if self._steps:
                self._update()

    def _on_training_start(self) -> None:
        coverage = coverage_of(self.model)
        self._off_policy = coverage is OFF_POLICY
        self._delays_actor = getattr(self.model, "policy_delay", 1) > 1
        self._counter = EpisodeCounter(self.training_env, under_way=self.num_timesteps > 0)
        writer = _Listener(self._on_dump)
        self.logger.output_formats.append(writer)
        self._undo.callback(self.logger.output_formats.remove, writer)
        if coverage is SB3_ON_POLICY:
            policy = self.model.policy
            self._network = Network(policy, [policy.optimizer], self._relay.metrics.level)
            self._undo.callback(self._network.close)

    def _on_rollout_start(self) -> None:
        if self._estimates is not None:
            self._update()

    def _on_step(self) -> bool:
        relay, model = self._relay, self.model
        if self._delays_actor:
            latest = self.logger.name_to_value
            self._dumped |= {key: float(latest[key]) for key in _DELAYED if latest.get(key)}
        if self._off_policy and len(self._steps) * model.n_envs >= OFF_POLICY_STEPS:
            self._update()
        dones, infos = self.locals["dones"], self.locals["infos"]
        normalizer = model.get_vec_normalize_env()
        rewards = self.locals["rewards"] if normalizer is None else normalizer.get_original_reward()
        obs = model._last_obs if relay.wants(Level.ROLLOUT_OBS | Level.HEALTH) else None
        self._steps.add(dones, infos, reward=rewards, action=self.locals["actions"], obs=obs)
        self._steps.episodes += self._counter.step(rewards, dones, infos)
        if relay.wants(Level.ENV_METRICS):
            self._steps.add_env_metrics(infos)
        self._steps.end = self.num_timesteps
        return relay.reporter.stop_reason is None

    def _on_rollout_end(self) -> None:
        if self._network:
            self._network.before_learning()
        if not self._off_policy:
            buffer = self.model.rollout_buffer  # type: ignore[attr-defined, unused-ignore]
            self._estimates = {
                "log_prob": buffer.log_probs.copy(),
                "value": buffer.values.copy(),
                "value_target": buffer.returns.copy(),
                "advantage": buffer.advantages.copy(),
            }

    def _on_dump(self, values: Mapping[str, Any]) -> None:
        evaluation = {}
        for key, value in self._measured(values).items():
            if key.startswith("eval/"):
                evaluation[_EVAL_KEYS.get(key, key)] = value
            elif self._off_policy or not key.startswith("train/"):  # those were read one rollout ago
                self._dumped[key] = value
        self._relay.log(evaluation, self.num_timesteps)

    def _update(self) -> None:
        relay, steps, estimates = self._relay, self._steps, self._estimates
        recorded = self._dumped | self._measured(self.logger.name_to_value)
        self._steps, self._estimates, self._dumped = Steps(), None, {}
        signals: dict[str, Any] = {}
        if estimates is None and not self._off_policy:  # cut short, so nothing was learnt from it
            recorded = {key: value for key, value in recorded.items() if not key.startswith("train/")}
        else:
            signals["rollout"] = self._rollout(steps, estimates or {})
            if self._network:
                signals |= self._network.take()
            elif relay.wants(READS_PARAMS):
                signals["params"] = weights_of(self.model)
        reduced = translated(self.model, recorded)
        relay.update(steps.end, reduced, episodes=steps.episodes, samples=steps.env_metrics, **signals)

    def _measured(self, values: Mapping[str, Any]) -> dict[str, float]:
        skipped = _DELAYED if self._delays_actor else ()
        return {key: value for key, value in numbers_in(values).items() if value or key not in skipped}

    def _rollout(self, steps: Steps, estimates: Mapping[str, Any]) -> Rollout | None:
        return steps.rollout(**estimates) if self._relay.wants(_READS_ROLLOUTS) else None


class _Listener(KVWriter):
    """Sees the logger's values before each dump clears them."""

    def __init__(self, listen: Callable[[Mapping[str, Any]], None]) -> None:
        self._listen = listen

    def write(self, key_values: dict[str, Any], key_excluded: Any, step: int = 0) -> None:
        self._listen(key_values)

    def close(self) -> None:
        """There is nothing to let go of."""
