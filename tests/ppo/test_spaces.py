"""Actions of several parts, and images."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import special, stats

from rollscope import ALL, InputError, MetricsCallback
from rollscope.callbacks import EvalCallback
from rollscope.envs import Box, Discrete, Env, MultiDiscrete, Step
from rollscope.ppo.heads import head_for
from rollscope.ppo.networks import Convolutions
from tests.helpers import tiny_config, train


@pytest.mark.heavy
def test_the_joint_distribution_is_the_product_of_its_parts():
    head = head_for({"keys": MultiDiscrete([2, 3]), "aim": Box(-1, np.ones(2)), "fire": Discrete(2)})
    outputs = np.random.default_rng(0).normal(size=(1, 9))
    aim, fire, first, second = np.split(outputs[0], [2, 4, 6])
    distribution = head(jnp.asarray(outputs), {"keys": jnp.array([[1, 1, 1, 0, 1]])})
    parts = [special.log_softmax(logits) for logits in (fire, first, second + np.array([0, -np.inf, 0]))]
    for picks in itertools.product(range(2), range(2), (0, 2)):
        action = {"aim": jnp.zeros((1, 2)), "fire": jnp.array(picks[:1]), "keys": jnp.array([picks[1:]])}
        expected = stats.norm.logpdf(0, aim).sum() + sum(map(np.take, parts, picks))
        assert distribution.log_prob(action) == pytest.approx([expected], rel=1e-5)
    entropy = 2 * stats.norm.entropy() + sum(stats.entropy(np.exp(part)) for part in parts)
    assert distribution.entropy() == pytest.approx([entropy], rel=1e-5)
    drawn = jax.vmap(lambda key: distribution.sample(seed=key))(jax.random.split(jax.random.key(0), 500))
    assert [set(column.tolist()) for column in drawn["keys"][:, 0].T] == [{0, 1}, {0, 2}]


@pytest.mark.parametrize(
    ("shape", "features"), [((24, 24, 3), 6 * 6 * 5), ((3, 24, 24), 6 * 6 * 5), ((7, 9), 7 * 9 * 5)]
)
def test_images_are_convolved_and_other_leaves_pass(shape, features):
    def encoded():
        obs = {"pixels": jnp.zeros((2, *shape), jnp.uint8), "speed": jnp.ones((2, 3))}
        return Convolutions(obs, (4, 5), "relu", nnx.Rngs(0))(obs)

    assert jax.eval_shape(encoded).shape == (2, features + 3)


def test_convolutions_without_an_image_are_refused():
    with pytest.raises(InputError, match=r"needs an image, but the observations are shaped \(4,\)"):
        train(config=tiny_config(conv_channels=(4,)))


class Spot(Env):
    """Pays for naming the row and the column of a bright patch, and for a dial near a half."""

    action_space = {"place": MultiDiscrete([2, 3]), "dial": Box(-1.0, 1.0)}  # noqa: RUF012
    max_steps = 4

    def reset(self, key):
        place = jax.random.randint(key, (2,), 0, jnp.array([2, 3]))
        board = jnp.zeros((2, 3), jnp.uint8).at[place[0], place[1]].set(255)
        return place, board.repeat(6, 0).repeat(4, 1)[..., None]

    def step(self, key, place, action):
        reward = (action["place"] == place).sum() - abs(action["dial"] - 0.5)
        return Step(*self.reset(key), reward, terminated=False)


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_a_dict_of_actions_is_learnt_from_images_without_an_alarm():
    config = tiny_config(
        60, num_envs=32, conv_channels=(4,), hidden_sizes=(32,), learning_rate=3e-3, gamma=0.5
    )
    callbacks = MetricsCallback(ALL), EvalCallback(10**6, at_start=True)
    _, records = train(*callbacks, env=Spot(), config=config)
    key = "eval/episode/return/mean"
    scores = {record.step: record.scalars[key] for record in records if key in record.scalars}
    assert list(scores) == [0, config.total_steps]
    assert scores[0] < 4 < 6 < scores[config.total_steps]
    assert [alarm for record in records for alarm in record.alarms] == []
