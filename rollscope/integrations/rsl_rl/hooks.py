"""Calls a scope from inside RSL-RL's PPO, which has no hooks, by wrapping methods of the runner's objects."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

import torch
from rsl_rl.runners import OnPolicyRunner
from rsl_rl.storage import RolloutStorage
from tensordict import TensorDict

from rollscope.core.levels import Level
from rollscope.integrations.torch.env_steps import EnvSteps
from rollscope.integrations.torch.relay import BackgroundRelay
from rollscope.integrations.torch.scope import Scope
from rollscope.integrations.torch.tensors import on_host

Means = Mapping[str, float]

_LOSS_NAMES = {"surrogate": "actor", "value": "critic"}


class _Stop(Exception):
    """Leaves `learn`, which has no other way to end early."""


@contextmanager
def watching(runner: OnPolicyRunner, relay: BackgroundRelay, iterations: int) -> Iterator[None]:
    """Watch one call of `learn`, and then leave the runner as it was."""
    algorithm, env = runner.alg, runner.env
    size = runner.cfg["num_steps_per_env"] * env.num_envs
    last = runner.current_learning_iteration  # None before the first, or 0 in RSL-RL 5
    step = 0 if last is None or not (last or algorithm.optimizer.state) else (last + 1) * size
    name = type(getattr(env, "unwrapped", env)).__name__
    config = {**runner.cfg, "num_envs": env.num_envs, "env": name, "env_options": env.cfg}
    model, steps = {"actor": algorithm.actor, "critic": algorithm.critic}, EnvSteps("same_step")
    total = step + iterations * size
    with (
        Scope(model, algorithm.optimizer, relay, steps, config=config, total_steps=total, step=step) as scope,
        ExitStack() as undo,
        suppress(_Stop),
    ):
        hooks = _Hooks(runner, scope, steps)
        places: list[tuple[object, str, Callable[..., object]]] = [
            (algorithm, "act", hooks.act),
            (algorithm, "process_env_step", hooks.process_env_step),
            (algorithm, "update", hooks.update),
            (algorithm.storage, "mini_batch_generator", hooks.minibatches),
            (algorithm.storage, "recurrent_mini_batch_generator", hooks.minibatches),
            (algorithm.actor, "get_output_log_prob", hooks.log_prob),
            (algorithm.critic, "forward", hooks.value),
        ]
        for owner, method, hook in places:
            undo.enter_context(_wrapped(owner, method, hook))
        yield


@contextmanager
def _wrapped(owner: object, method: str, hook: Callable[..., object]) -> Iterator[None]:
    """Route one object's method through `hook`, which gets the method as its first argument."""
    own = vars(owner).get(method)
    vars(owner)[method] = functools.partial(hook, getattr(owner, method))
    try:
        yield
    finally:
        del vars(owner)[method]
        if own:
            vars(owner)[method] = own


class _Hooks:
    def __init__(self, runner: OnPolicyRunner, scope: Scope, steps: EnvSteps) -> None:
        self._algorithm, self._env, self._scope, self._steps = runner.alg, runner.env, scope, steps

    def act(self, act: Callable[[TensorDict], torch.Tensor], obs: TensorDict) -> torch.Tensor:
        if self._scope.stop_reason:
            raise _Stop
        if self._steps.under_way is None:  # `learn` has by now moved each env's clock, if it was asked to
            self._steps.under_way = on_host("episode_length_buf", self._env.episode_length_buf) > 0
        return act(obs)

    def process_env_step(
        self,
        process: Callable[..., object],
        obs: TensorDict,
        rewards: torch.Tensor,
        dones: torch.Tensor,
        extras: Mapping[str, torch.Tensor],
    ) -> object:
        """Read the rewards before the algorithm adds values to them at time-outs."""
        ended, time_outs = dones.bool(), extras.get("time_outs")
        truncated = None if time_outs is None else ended & time_outs.to(ended)
        terminated = ended if truncated is None else ended & ~truncated
        self._scope.step(rewards, terminated, truncated, extras.get("episode", extras.get("log")))
        return process(obs, rewards, dones, extras)

    def log_prob(
        self, log_prob: Callable[[torch.Tensor], torch.Tensor], actions: torch.Tensor
    ) -> torch.Tensor:
        self._log_prob = log_prob(actions)
        if torch.is_grad_enabled():
            with torch.no_grad():
                self._entropy = self._algorithm.actor.output_entropy
        return self._log_prob

    def value(self, critic: Callable[..., torch.Tensor], *args: object, **kwargs: object) -> torch.Tensor:
        self._value = critic(*args, **kwargs)
        return self._value

    def minibatches(
        self, generator: Callable[..., Iterator[RolloutStorage.Batch]], *args: int, **kwargs: int
    ) -> Iterator[RolloutStorage.Batch]:
        """Report each gradient step when the algorithm comes back for the next batch."""
        for batch in generator(*args, **kwargs):
            own = slice(len(batch.actions))  # symmetry appends mirrored samples
            yield batch
            log_prob = self._log_prob.detach()[own]
            self._scope.minibatch(
                None,
                log_prob=log_prob,
                log_ratio=log_prob - batch.old_actions_log_prob[own].view_as(log_prob),
                clip_range=self._algorithm.clip_param,
                entropy=self._entropy[own],
                value=self._value[own],
                old_value=batch.values[own],
                value_target=batch.returns[own],
                advantage=batch.advantages[own],
            )

    def update(self, update: Callable[[], Means | tuple[Means, Means]]) -> Means | tuple[Means, Means]:
        result, storage = update(), self._algorithm.storage
        losses = result[0] if isinstance(result, tuple) else result  # RSL-RL 5 gives only the losses
        means = {_LOSS_NAMES.get(name, name): loss for name, loss in losses.items() if name != "entropy"}
        fields = {
            "obs": storage.observations,
            "action": storage.actions,
            "log_prob": storage.actions_log_prob,
            "value": storage.values,
            "value_target": storage.returns,
            "advantage": storage.returns - storage.values,  # the stored ones are normalised
        }
        named = {f"losses/{name}/mean": loss for name, loss in means.items()}
        self._scope.end_update(fields, {Level.LOSSES: named})
        return result
