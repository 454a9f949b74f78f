"""The samplers are slices of bounded size, whatever the loop's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rollscope import Minibatch, Rollout
from rollscope.callbacks.health.samplers import minibatch_sample, rollout_sample, step_sample
from rollscope.diagnosis.sample import KEPT_MINIBATCHES


def signals(time, envs, obs, agents=()):
    steps, rows = jnp.zeros((time, envs, *agents)), jnp.zeros(time * envs // 4)
    fields = dict.fromkeys(("reward", "log_prob", "value", "value_target", "advantage"), steps)
    flags = dict.fromkeys(("terminated", "truncated", "valid"), steps > 0)
    rollout = Rollout(
        obs=jnp.zeros((*steps.shape, *obs)), action=jnp.zeros((*steps.shape, 21)), **fields, **flags
    )
    names = ("log_ratio", "entropy", "value", "value_target", "advantage", "log_prob", "old_value", "valid")
    return rollout, Minibatch({"actor": 0.0}, **dict.fromkeys(names, rows))


@pytest.mark.parametrize(
    "shape",
    [(32, 64, (4,)), (4096, 1, (17,)), (20, 8191, (376,)), (128, 64, (84, 84, 4)), (100, 512, (60,), (9,))],
)
def test_a_sample_has_at_most_400_kilobytes(shape):
    def sample():
        rollout, minibatch = signals(*shape)
        return rollout_sample(rollout), [minibatch_sample(minibatch)] * KEPT_MINIBATCHES

    assert 0 < sum(4 * leaf.size for leaf in jax.tree.leaves(jax.eval_shape(sample))) <= 400_000


def test_a_large_rollout_keeps_the_last_steps_of_envs_from_both_halves():
    reward = np.arange(600 * 16, dtype="float32").reshape(600, 16)
    sample = jax.jit(rollout_sample)(Rollout(reward, reward < 0, advantage=reward))
    assert sample["env"].tolist() == [0, 1, 8, 9]
    assert np.array_equal(sample["reward"], reward[88:, [0, 1, 8, 9]])
    assert (sample["count"], sample["mean_advantage"]) == pytest.approx((reward.size, reward.mean()))


def test_a_step_has_the_means_of_all_its_valid_rows():
    log_ratio, advantage = np.random.default_rng(0).normal(size=(2, 5000))
    valid, ratio = advantage < 1, np.exp(log_ratio)
    minibatch = Minibatch(None, np.where(valid, log_ratio, np.nan), 0.2, valid=valid, advantage=advantage)
    objective = np.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)[valid].mean()
    assert jax.jit(step_sample)(minibatch)["mean_objective"] == pytest.approx(objective, rel=1e-5)
