"""Calls a scope from inside RSL-RL's PPO, which has no hooks, by wrapping methods of the runner's objects."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import torch
from rsl_rl.algorithms import PPO
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from rollscope.core.errors import warn_user
from rollscope.core.levels import Level
from rollscope.diagnosis.alarms import AlarmName
from rollscope.integrations.shared.calls import StopTraining, Variables, after_each_batch, wrapped
from rollscope.integrations.shared.relay import Relay
from rollscope.integrations.torch.env_steps import EnvSteps
from rollscope.integrations.torch.scope import Scope
from rollscope.integrations.torch.tensors import log_of, on_host

Means = Mapping[str, float]

_LOSS_NAMES = {"surrogate": "actor", "value": "critic"}


@contextmanager
def watching(runner: OnPolicyRunner, relay: Relay, iterations: int) -> Iterator[Scope]:
    """Watch one call of `learn`, and then leave the runner as it was."""
    algorithm, env = runner.alg, runner.env
    size = runner.cfg["num_steps_per_env"] * env.num_envs
    last = runner.current_learning_iteration  # None before the first, or 0 in RSL-RL 5
    step = 0 if last is None or not (last or algorithm.optimizer.state) else (last + 1) * size
    name = type(getattr(env, "unwrapped", env)).__name__
    config = {**runner.cfg, "num_envs": env.num_envs, "env": name, "env_options": env.cfg}
    model, steps = {"actor": algorithm.actor, "critic": algorithm.critic}, EnvSteps("same_step")
    ignore = _expected_alarms(algorithm) if relay.wants(Level.HEALTH) else []

    def act(act: Callable[[TensorDict], torch.Tensor], obs: TensorDict) -> torch.Tensor:
        if scope.stop_reason:
            raise StopTraining
        if steps.under_way is None:  # `learn` has by now moved each env's clock, if it was asked to
            steps.under_way = on_host("episode_length_buf", env.episode_length_buf) > 0
        return act(obs)

    def process_env_step(
        process: Callable[..., object],
        obs: TensorDict,
        rewards: torch.Tensor,
        dones: torch.Tensor,
        extras: Variables,
    ) -> object:
        """Read the rewards before the algorithm adds values to them at time-outs."""
        ended, time_outs = dones.bool(), extras.get("time_outs")
        truncated = None if time_outs is None else ended & time_outs.to(ended)
        terminated = ended if truncated is None else ended & ~truncated
        scope.step(rewards, terminated, truncated, extras.get("episode", extras.get("log")))
        return process(obs, rewards, dones, extras)

    def update(update: Callable[[], Means | tuple[Means, Means]]) -> Means | tuple[Means, Means]:
        result, storage = update(), algorithm.storage
        means = result[0] if isinstance(result, tuple) else result  # RSL-RL 5 gives only the losses
        losses = {
            f"losses/{_LOSS_NAMES.get(key, key)}/mean": means[key] for key in means.keys() - {"entropy"}
        }
        fields = {
            "obs": storage.observations,
            "action": storage.actions,
            "log_prob": storage.actions_log_prob,
            "value": storage.values,
            "value_target": storage.returns,
            "advantage": storage.returns - storage.values,  # the stored ones are normalised
        }
        scope.end_update(fields, {Level.LOSSES: losses})
        return result

    minibatches = after_each_batch(lambda loop: _report_step(scope, loop, algorithm.clip_param))
    with (
        Scope(
            model,
            algorithm.optimizer,
            relay,
            steps,
            config=config,
            total_steps=step + iterations * size,
            step=step,
            ignore=ignore,
        ) as scope,
        wrapped(algorithm, act=act, process_env_step=process_env_step, update=update),
        wrapped(
            algorithm.storage, mini_batch_generator=minibatches, recurrent_mini_batch_generator=minibatches
        ),
        suppress(StopTraining),
    ):
        yield scope


def _expected_alarms(algorithm: PPO) -> list[AlarmName]:
    """Name RSL-RL 5's known ratio error, which as an alarm would be blamed for any trouble."""
    normalises_as_it_acts = "update_normalization" in type(algorithm).process_env_step.__code__.co_names
    if not (normalises_as_it_acts and getattr(algorithm.actor, "obs_normalization", False)):
        return []
    warn_user(
        "This RSL-RL changes its observation normaliser at each env step, so the probability ratio is not 1 "
        "before the first gradient step, and the alarm first_ratio_error is off. Runs learn in spite of "
        "that, and RSL-RL 6.1 has mended it. `policy/first_ratio_error` has the size, and the stage `ratio` "
        "departs if the usual error is large."
    )
    return ["first_ratio_error"]


def _report_step(scope: Scope, loop: Variables, clip_range: float) -> None:
    """Give the scope a gradient step from the variables of `PPO.update`, as far as a fork has kept them."""
    if not loop.keys() >= {"batch", "ratio", "entropy"}:
        return
    batch, own = loop["batch"], len(loop["entropy"])
    fields = {
        "log_prob": loop.get("actions_log_prob"),
        "log_ratio": log_of(loop["ratio"]),
        "entropy": loop["entropy"],
        "value": loop.get("values"),
        "old_value": batch.values,
        "value_target": batch.returns,
        "advantage": batch.advantages,
    }
    losses = {
        "actor": loop.get("surrogate_loss"),
        "critic": loop.get("value_loss"),
        "total": loop.get("loss"),
    }
    # Symmetry appends mirrored samples, which no policy drew and which the losses then cover too.
    rows = {name: field[:own] for name, field in fields.items() if field is not None}
    scope.minibatch(losses if own == len(loop["ratio"]) else None, clip_range=clip_range, **rows)
