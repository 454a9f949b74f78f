import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from rollscope import MetricsCallback, capture_activations
from tests.helpers import scalars


class SharedTrunk(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(1, 2, (3, 3), rngs=rngs)
        self.trunk = nnx.Linear(32, 5, rngs=rngs)
        self.norm = nnx.LayerNorm(5, rngs=rngs)
        self.actor = nnx.Linear(5, 3, rngs=rngs)
        self.critic = nnx.Sequential(nnx.Linear(5, 4, rngs=rngs), jnp.tanh, nnx.Linear(4, 1, rngs=rngs))

    def features(self, image):
        return nnx.relu(self.norm(self.trunk(nnx.relu(self.conv(image)).reshape(len(image), -1))))

    def __call__(self, image):
        features = self.features(image)
        return self.actor(features), self.critic(features)


@pytest.mark.heavy
def test_activations_are_taken_after_the_nonlinearity_and_the_network_is_untouched():
    network, images = SharedTrunk(nnx.Rngs(0)), jax.random.normal(jax.random.key(0), (6, 4, 4, 1))
    before = nnx.graphdef(network)
    found = jax.jit(capture_activations)(network, images)
    assert list(found.hidden) == ["conv", "trunk", "critic/layers/0"]
    assert found.last == ("trunk", "critic/layers/0")
    np.testing.assert_allclose(found.hidden["trunk"], network.features(images), atol=1e-5)
    assert nnx.graphdef(network) == before


def test_layers_under_the_networks_own_transform_are_left_out():
    class Looped(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.head = nnx.Linear(2, 4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)
            self.loop = nnx.RNN(nnx.GRUCell(4, 4, rngs=rngs))

        def __call__(self, x):
            return self.head(self.loop(self.embed(x), initial_carry=jnp.zeros((3, 4))))

    assert list(capture_activations(Looped(nnx.Rngs(0)), jnp.ones((3, 5, 2))).hidden) == ["embed"]


def test_unit_shares_and_effective_rank_equal_numpy():
    features = np.float32(np.random.default_rng(0).normal(size=(100, 10)))
    features[:, :2] *= 0.01  # dormant
    features[:, 2:5] = 1  # saturated
    singular = np.linalg.svd(np.float64(features), compute_uv=False)
    shares = singular / singular.sum()
    found = scalars(
        MetricsCallback("layers", layer_filter="actor*"),
        {"activations": {"actor": features, "critic": features}},
    )
    assert found == pytest.approx(
        {
            "layers/actor/dormant_share": 0.2,
            "layers/actor/saturated_share": 0.3,
            "layers/actor/effective_rank": np.exp(-(shares * np.log(shares + 1e-300)).sum()),
        },
        rel=1e-4,
    )
