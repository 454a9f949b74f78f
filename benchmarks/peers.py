"""nnx-ppo and PureJaxRL on our workloads, with no logging."""

import os
import re
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from flax import nnx, struct
from nnx_ppo.algorithms import ppo
from nnx_ppo.algorithms.types import LoggingLevel
from nnx_ppo.networks.factories import make_mlp_actor_critic

import rollscope
from benchmarks.measuring import seconds
from rollscope.envs import Discrete
from rollscope.integrations.optax import watch


class State(struct.PyTreeNode):
    inner: jax.Array
    obs: jax.Array
    reward: jax.Array
    done: jax.Array
    info: dict
    metrics: dict


class Adapted:
    """nnx-ppo's actions are continuous, so CartPole is pushed by the sign of one."""

    def __init__(self, env):
        self.env, self.discrete = env, isinstance(env.action_space, Discrete)

    def reset(self, key):
        inner, obs = self.env.reset(key)
        info = {"truncated": jnp.bool_(False), "elapsed": jnp.int32(0)}
        return State(inner, obs, jnp.float32(0), jnp.float32(0), info, {})

    def step(self, state, action):
        step = self.env.step(None, state.inner, (action[0] > 0).astype(int) if self.discrete else action)
        elapsed = state.info["elapsed"] + 1
        truncated = elapsed >= self.env.max_steps
        done = (step.terminated | truncated).astype(jnp.float32)
        return State(
            step.state, step.obs, step.reward, done, {"truncated": truncated, "elapsed": elapsed}, {}
        )


class NnxPpo:
    def __init__(self, workload):
        config, env = workload.config, Adapted(workload.env)
        observations = env.reset(jax.random.key(0)).obs.size
        actions, sizes = 1 if env.discrete else workload.env.action_space.shape[0], list(config.hidden_sizes)
        networks = make_mlp_actor_critic(
            observations, actions, sizes, sizes, nnx.Rngs(0), activation=jnp.tanh
        )
        self._state = ppo.new_training_state(env, networks, config.num_envs, 0, gradient_clipping=0.5)
        settings = (
            config.num_envs,
            config.rollout_length,
            0.95,
            0.99,
            0.2,
            True,
            False,
            4,
            4,
            1.0,
            LoggingLevel.NONE,
        )
        self._step = nnx.jit(lambda state: ppo.ppo_step(env, state, *settings))
        self.timed(3)

    def timed(self, updates):
        def work():
            for _ in range(updates):
                self._state, _ = self._step(self._state)
            jax.block_until_ready(self._state.steps_taken)

        return seconds(work) / updates


def loaded(name, edits=(), **names):
    """Run one of PureJaxRL's files after some replacements in its text, and give what it defines."""
    from gymnax.wrappers import purerl

    class LogWrapper(purerl.LogWrapper):
        def step(self, *arguments):
            obs, state, reward, terminated, truncated, info = super().step(*arguments)
            return obs, state, reward, terminated | truncated, info

    # Its own two wrappers are these, for an older gymnax and in a file that also needs brax and navix.
    wrappers = {"LogWrapper": LogWrapper, "FlattenObservationWrapper": purerl.FlattenObservationWrapper}
    sys.modules["wrappers"] = SimpleNamespace(**wrappers)
    source = Path(PureJaxRL.folder, "purejaxrl", name).read_text()
    for pattern, replacement in edits:
        source, count = re.subn(pattern, replacement, source)
        assert count == 1, f"{name} has {count} matches of {pattern}"
    namespace = {"__name__": __name__, **names}
    exec(source, namespace)
    return namespace


def recurrent_purejaxrl(monitor):
    """Give `ppo_rnn.py`'s training function, with the lines of docs/own-loop.md if there is a monitor."""
    minibatch = """rs.Minibatch(
        {"actor": loss_actor, "critic": value_loss}, log_prob - traj_batch.log_prob, config["CLIP_EPS"],
        entropy, value, targets, advantage=gae)"""
    signals = """{
        "rollout": rs.Rollout.of(traj_batch, advantage=advantages, value_target=targets),
        "minibatch": loss_info[1], "params": train_state.params, "optimizer": train_state.opt_state,
        "activations": rs.capture_activations(
            network, train_state.params, initial_hstate, (traj_batch.obs, traj_batch.done))}"""
    edits = (
        (r"tx=tx", "tx=watch(tx)"),
        (r"\(value_loss, loss_actor, entropy\)", minibatch),
        (r"return runner_state, metric", f"return runner_state, {signals}"),
        (r"metric = jax.lax.scan\(([^)]*)\)", r"_, metric = scan(\1)"),
    )
    scan = partial(rollscope.monitored_scan, monitor, minibatch_axes=2)
    for_new_flax = (
        (r"nn.GRUCell\(\)\(", "nn.GRUCell(ins.shape[1])("),
        (r"(?s)nn.GRUCell.initialize_carry\(.*?hidden_size\s*\)", "jnp.zeros((batch_size, hidden_size))"),
    )
    script = loaded(
        "ppo_rnn.py", for_new_flax + (edits if monitor else ()), rs=rollscope, watch=watch, scan=scan
    )
    sizes = {
        "NUM_ENVS": 4,
        "NUM_STEPS": 128,
        "TOTAL_TIMESTEPS": 50_000,
        "UPDATE_EPOCHS": 4,
        "NUM_MINIBATCHES": 4,
    }
    weights = {"GAMMA": 0.99, "GAE_LAMBDA": 0.95, "CLIP_EPS": 0.2, "ENT_COEF": 0.01, "VF_COEF": 0.5}
    optimiser = {"LR": 2.5e-4, "ANNEAL_LR": True, "MAX_GRAD_NORM": 0.5}
    return script["make_train"]({"ENV_NAME": "CartPole-v1", **sizes, **weights, **optimiser})


class PureJaxRL:
    """Its `ppo.py` on gymnax's CartPole, whose network has the small workload's layers."""

    folder = os.environ.get("ROLLSCOPE_PUREJAXRL")

    def __init__(self, workload, updates):
        script, config = loaded("ppo.py"), workload.config
        settings = {
            "ENV_NAME": "CartPole-v1",
            "TOTAL_TIMESTEPS": updates * config.steps_per_update,
            "NUM_ENVS": config.num_envs,
            "NUM_STEPS": config.rollout_length,
            "UPDATE_EPOCHS": config.num_epochs,
            "NUM_MINIBATCHES": config.num_minibatches,
            "LR": config.learning_rate,
            "ANNEAL_LR": True,
            "GAMMA": config.gamma,
            "GAE_LAMBDA": config.gae_lambda,
            "CLIP_EPS": config.clip_range,
            "ENT_COEF": config.entropy_weight,
            "VF_COEF": config.critic_weight,
            "MAX_GRAD_NORM": config.max_grad_norm,
            "ACTIVATION": config.activation,
        }
        train = script["make_train"](settings)
        self._train = jax.jit(lambda key: train(key)["runner_state"])
        self.timed(updates)

    def timed(self, updates):
        """A whole run is one call, so `updates` must be the number that it was made for."""
        return seconds(lambda: jax.block_until_ready(self._train(jax.random.PRNGKey(0)))) / updates
