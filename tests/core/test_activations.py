from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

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


def test_layers_under_the_networks_own_scan_count_as_one():
    class Looped(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.head = nnx.Linear(2, 4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)
            self.loop = nnx.RNN(nnx.GRUCell(4, 4, rngs=rngs))

        def __call__(self, x):
            return self.head(self.loop(self.embed(x), initial_carry=jnp.zeros((3, 4))))

    assert list(capture_activations(Looped(nnx.Rngs(0)), jnp.ones((3, 5, 2))).hidden) == [
        "embed",
        "loop/cell",
    ]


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


class ScannedCell(linen.Module):
    @partial(linen.scan, variable_broadcast="params", split_rngs={"params": False})
    @linen.compact
    def __call__(self, memory, inputs):
        features, resets = inputs
        return linen.GRUCell(6)(jnp.where(resets[:, None], 0, memory), features)


class LinenMemory(linen.Module):
    """It returns what its first layer and its cell pass on."""

    style: str

    @linen.compact
    def __call__(self, obs):
        embedded, memory = linen.relu(linen.Dense(5, name="embed")(obs)), jnp.ones((obs.shape[1], 6))
        if self.style == "scan":
            features = ScannedCell(name="core")(memory, (embedded, obs[..., 0] > 1))[1]
        elif self.style == "rnn":
            features = linen.RNN(linen.GRUCell(6, name="core"))(embedded)
        else:
            features = linen.OptimizedLSTMCell(6, name="core")((memory, memory), embedded)[1]
        return linen.Dense(1)(features), embedded, features


class NnxMemory(nnx.Module):
    def __init__(self, style):
        rngs, self.style = nnx.Rngs(0), style
        self.embed, self.head = nnx.Linear(4, 5, rngs=rngs), nnx.Linear(6, 1, rngs=rngs)
        cell = nnx.GRUCell(5, 6, rngs=rngs)
        self.core = nnx.RNN(cell) if style == "rnn" else cell

    def __call__(self, obs):
        embedded = nnx.relu(self.embed(obs))
        features = self.core(embedded) if self.style == "rnn" else self.core(jnp.ones(6), embedded)[1]
        return self.head(features), embedded, features


@pytest.mark.parametrize("case", ["linen scan", "linen rnn", "linen cell", "nnx rnn", "nnx cell"])
def test_a_recurrent_cell_is_one_layer_even_under_a_scan(case):
    (library, style), obs = case.split(), jax.random.normal(jax.random.key(0), (7, 3, 4))
    network = LinenMemory(style) if library == "linen" else NnxMemory(style)
    args = (network.init(jax.random.key(1), obs), obs) if library == "linen" else (obs,)
    _, embedded, features = (network.apply if library == "linen" else network)(*args)
    found = jax.jit(lambda *args: capture_activations(network, *args))(*args)
    (first, passed), (second, remembered) = found.hidden.items()
    assert (first, second.split("/")[0], found.last) == ("embed", "core", (second,))
    assert np.sort(passed, axis=None) == pytest.approx(np.sort(embedded, axis=None), abs=1e-6)
    assert np.asarray(remembered) == pytest.approx(np.asarray(features), abs=1e-6)
