"""A loop that is one scan: the watched optimiser, and `monitored_scan`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from rollscope import MetricsCallback, Minibatch, Monitor, Rollout
from rollscope.integrations.optax import watch
from rollscope.integrations.scan import monitored_scan
from tests.helpers import reports

pytestmark = pytest.mark.filterwarnings("ignore:Not logged")

PARAMS = {"w": jnp.zeros(2), "b": jnp.zeros(())}


def gradient(size):
    return {"w": jnp.array([0.6, 0.8]) * size, "b": jnp.zeros(())}


@pytest.mark.heavy
def test_a_watched_optimiser_updates_alike_and_each_step_counts_once():
    plain = optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1, momentum=0.0))
    watched = watch(plain, steps=4)
    states, observations, sizes = [plain.init(PARAMS), watched.init(PARAMS)], [], iter(range(1, 99))
    for steps in (3, 2, 0, 6):
        for _ in range(steps):
            grads = gradient(next(sizes))
            (expected, states[0]), (found, states[1]) = (
                plain.update(grads, states[0]),
                watched.update(grads, states[1]),
            )
            jax.tree.map(np.testing.assert_array_equal, found, expected)
        observations.append({"optimizer": states[1], "params": PARAMS})
    records = reports("grad_norm,layers", *observations)
    assert [record.scalars.get("grad_norm/mean") for record in records] == pytest.approx([2, 4.5, None, 9.5])
    assert records[1].scalars["layers/w/update_norm"] == pytest.approx(0.1)


@pytest.mark.heavy
def test_an_nnx_optimiser_can_be_watched():
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, watch(optax.adam(0.1)), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda model: model(jnp.array([3.0, 4.0]))[0])(model))
    (record,) = reports("layers", {"optimizer": optimizer, "params": model})
    assert record.scalars["layers/kernel/grad_norm"] == pytest.approx(5)


def test_an_unwatched_optimiser_is_named():
    with pytest.raises(ValueError, match="watch"):
        Monitor([]).init(optimizer=optax.adam(0.1).init(PARAMS))


def test_a_scan_reports_stacked_minibatches_and_its_last_updates():
    def update(count, scale):
        log_ratio = jnp.arange(6.0).reshape(2, 3, 1) * jnp.ones(4) / 100
        rollout = Rollout(jnp.ones((2, 1)) * scale, jnp.ones((2, 1), bool))
        return count + 1, {
            "rollout": rollout,
            "minibatch": Minibatch({"actor": log_ratio[..., 0]}, log_ratio, 0.025),
        }

    monitor = Monitor([MetricsCallback("losses,actor_extra,episodes", report_every=5)])
    count, _, packets = jax.jit(
        lambda: monitored_scan(monitor, update, 0, jnp.arange(7.0), minibatch_axes=2)
    )()
    records = monitor.decode(packets)
    assert (count, [(each.step, each.scalars["episode/return/mean"]) for each in records]) == (
        7,
        [(10, 2), (14, 5.5)],
    )
    found = records[1].scalars
    assert (found["policy/first_ratio_error"], found["losses/clipping_fraction/mean"]) == (0, 0.5)
    assert found["losses/actor/mean"] == pytest.approx(0.025)
    with pytest.raises(ValueError, match="minibatch_axes"):
        monitored_scan(monitor, update, 0, jnp.arange(7.0))


def test_a_scan_in_chunks_keeps_its_step_and_its_open_episodes():
    def update(time, _):
        steps = time + jnp.arange(1, 4)[:, None]
        return time + 3, {"rollout": Rollout(jnp.ones((3, 1)), steps % 5 == 0)}

    monitor, time, state, records = Monitor([MetricsCallback("episodes")]), 0, None, []
    for _ in range(2):
        time, state, packets = monitored_scan(monitor, update, time, length=3, state=state)
        records += monitor.decode(packets)
    assert [record.step for record in records] == [3, 6, 9, 12, 15, 18]
    assert [record.scalars.get("episode/return/mean") for record in records] == [None, 5, None, 5, 5, None]


def one_episode(carry, _):
    return carry, {"rollout": Rollout(jnp.ones((1, 1)), jnp.ones((1, 1), bool))}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("finals", "steps"),
    [((False, False, True), [5, 10, 15, 20, 21]), ((True,) * 3, [5, 7, 10, 14, 15, 20, 21])],
)
def test_chunks_keep_the_cadence_of_one_long_scan(finals, steps):
    monitor, state, records = Monitor([MetricsCallback("episodes", report_every=5)]), None, []
    for final in finals:
        _, state, packets = monitored_scan(monitor, one_episode, 0, length=7, state=state, final=final)
        records += monitor.decode(packets)
    assert [record.step for record in records] == steps
    assert [record.scalars["episode/count"] for record in records] == np.diff([0, *steps]).tolist()


def test_a_scan_stacks_only_the_packets_that_are_due():
    monitor = Monitor([MetricsCallback("episodes", report_every=100)])
    packets = jax.vmap(lambda seed: monitored_scan(monitor, one_episode, seed, length=20_000)[2])(
        jnp.arange(2)
    )
    assert packets.words.shape[1] <= 202
    found = [(record.step, record.run) for record in monitor.decode(packets)]
    assert found == [(step, run) for step in range(100, 20_001, 100) for run in range(2)]
