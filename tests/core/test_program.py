"""What the compiled program holds: how much memory it takes, and whether a GPU would have to wait in it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rollscope import ALL, MetricsCallback, Monitor, Rollout
from rollscope.envs import make
from rollscope.ppo.program import Program
from tests.helpers import scalars, tiny_config
from tests.lowering import operations_for_cuda

pytestmark = pytest.mark.filterwarnings("ignore:Not logged")


def everything(report_every):
    return Monitor([MetricsCallback(ALL, percentiles=(25, 50), histograms=True, report_every=report_every)])


def test_the_reader_of_programs_sees_what_makes_a_gpu_wait():
    def waits(x):
        x = jax.lax.while_loop(lambda x: x < 9, lambda x: x * 2, x)
        return jax.lax.fori_loop(0, 3, lambda _, x: jax.lax.cond(x > 0, jnp.sin, jnp.cos, x), x)

    found = operations_for_cuda(jax.jit(waits).trace(1.0))
    assert found >= {("open loop", ()), ("cond", ("loop",))}


@pytest.mark.heavy
@pytest.mark.parametrize(("report_every", "settings"), [(1, {}), ("auto", {"recurrent": "gru", "seeds": 2})])
def test_the_trainers_update_has_no_open_loop_no_cond_in_a_loop_and_no_svd(report_every, settings):
    config = tiny_config(**settings)
    program = Program(
        make("cartpole").vectorized(8, 0), config, {}, None, None, everything(report_every), None
    )
    operations = {name: operations_for_cuda(traced) for name, traced in program.trace() if name != "init"}
    update = operations["learn"] | operations["acting"] | operations["learning"]
    assert {found for found in update if found[0] != "loop"} <= {("cond", ())}
    assert {name for name, _ in operations["drain"]} == {"loop", "svd"}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("report_every", "svd"), [(1, [("loop", "loop")]), (4, [("cond", "loop", "loop")]), ("auto", [])]
)
def test_a_loop_of_seeds_takes_an_svd_only_for_a_report_and_one_at_a_time(report_every, svd):
    """The loops go over seeds and layers. Batched LAPACK calls can deadlock XLA's CPU threads."""
    monitor = everything(report_every)
    signals = {
        "rollout": Rollout(jnp.ones((4, 2)), jnp.ones((4, 2), bool)),
        "activations": {"a": jnp.ones((9, 3))},
    }
    states = jax.eval_shape(jax.vmap(lambda _: monitor.init(**signals)), jnp.arange(3))
    found = operations_for_cuda(
        jax.jit(jax.vmap(lambda state: monitor.drain(monitor.observe(state, **signals)))).trace(states)
    )
    assert [inside for name, inside in found if name == "svd"] == svd
    assert "open loop" not in dict(found)


def scratch_bytes(callback, **signals):
    monitor = Monitor([callback])
    state = jax.eval_shape(lambda: monitor.init(**signals))
    update = jax.jit(lambda state, signals: monitor.drain(monitor.observe(state, **signals)))
    return update.lower(state, signals).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.heavy
@pytest.mark.parametrize("frame", [(84, 84), (7056,), (84, 84, 1), (2, 2, 42, 42)])
def test_large_observations_take_little_memory_whatever_their_axes(frame):
    reward, ended, obs = (
        jax.ShapeDtypeStruct((32, 640, *shape), dtype)
        for shape, dtype in (((), "float32"), ((), bool), (frame, "uint8"))
    )
    rollout = Rollout(reward, ended, valid=ended, obs=obs, net_metrics={"attention": obs})
    assert scratch_bytes(MetricsCallback(ALL, percentiles=[50]), rollout=rollout) < 30e6


@pytest.mark.heavy
@pytest.mark.parametrize("shapes", [[(4001, 5001)], [(2000, 2500)] * 4 + [(2500,)] * 4])
@pytest.mark.parametrize(("percentiles", "copies"), [((), 0.1), ((25, 50), 1.1)])
def test_weights_are_not_copied_but_once_for_percentiles(shapes, percentiles, copies):
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    assert (
        scratch_bytes(MetricsCallback("weights,layers,health", percentiles=percentiles), params=params)
        < copies * 80e6
    )


def test_millions_of_weights_have_exact_statistics():
    rng = np.random.default_rng(0)
    params = {"large": np.float32(rng.normal(3, 1, (2001, 2101))), "small": np.float32([-50, 7])}
    pooled = np.float64(np.concatenate([array.ravel() for array in params.values()]))
    found = scalars(MetricsCallback("weights,layers", percentiles=(0, 1, 50)), {"params": params})
    expected = {f"weights/p{level}": np.percentile(pooled, level) for level in (0, 1, 50)}
    expected |= {
        f"layers/{name}/weight_norm": np.linalg.norm(np.float64(array)) for name, array in params.items()
    }
    assert found == pytest.approx(
        {"weights/mean": pooled.mean(), "weights/std": pooled.std(), **expected}, rel=2e-6
    )
