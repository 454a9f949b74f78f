"""Mapped axes that hold one run's replicas, and those that hold runs. Devices need a process of their own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from rollscope import InputError, MetricsCallback, Minibatch, Monitor, Reporter, Rollout
from rollscope.integrations.scan import monitored_scan
from rollscope.loggers import MemoryLogger
from tests.helpers import curves, output_of, python, tiny_config, train

LEVEL = "episodes,losses,rollout_stats,weights"
pytestmark = pytest.mark.filterwarnings("ignore:Not logged")


def data(*leading):
    """Rewards and ends of 3 updates × 5 steps × 2 envs, where each replica has a level of its own."""
    rng, shape = np.random.default_rng(0), (*leading, 3, 5, 2)
    levels = 10 * np.arange(np.prod(leading)).reshape(*leading, 1, 1, 1)
    return np.float32(rng.normal(size=shape) + levels), rng.random(shape) < 0.3


def records_of(mapped, arrays, axis_name=None, streams=False, every=1, level=LEVEL):
    monitor = Monitor([MetricsCallback(level, percentiles=[50], report_every=every)], axis_name=axis_name)
    memory = MemoryLogger()

    def loop(reward, done):
        def update(carry, steps):
            minibatch = Minibatch(losses={"mean": steps[0].mean()})
            return carry, {
                "rollout": Rollout(*steps),
                "minibatch": minibatch,
                "params": {"w": jnp.arange(3.0)},
            }

        stream = reporter if streams else None
        return monitored_scan(monitor, update, (), (reward, done), minibatch_axes=0, stream=stream)[2]

    with Reporter(monitor, [memory]) as reporter:
        if (packets := mapped(loop)(*arrays)) is not None:
            reporter.report(packets)
    return memory.records


def as_one_run(arrays, **options):
    """The curves of all replicas' envs side by side, with no map."""
    joined = [np.concatenate(array.reshape(-1, *array.shape[-3:]), axis=-1) for array in arrays]
    return pytest.approx(curves(records_of(jax.jit, joined, **options)), rel=1e-5, abs=1e-5)


def assert_runs_are_apart(records, arrays, **options):
    assert {record.num_runs for record in records} == {len(arrays[0])}
    for run, own in enumerate(zip(*arrays, strict=True)):
        assert curves(record for record in records if record.run == run) == as_one_run(own, **options)


@pytest.mark.heavy
@pytest.mark.parametrize(("streams", "every"), [(False, 1), (False, 2), (True, 1)])
def test_a_named_vmap_axis_is_one_run_and_the_axis_around_it_holds_seeds(streams, every):
    def mapped(loop):
        return jax.jit(jax.vmap(jax.vmap(loop, axis_name="batch")))

    records = records_of(mapped, data(2, 2), "batch", streams, every)
    assert_runs_are_apart(records, data(2, 2), every=every)
    assert records[-1].step == 3 * 5 * 4


@pytest.mark.heavy
def test_replicas_that_are_not_named_are_pointed_out(caplog):
    records_of(lambda loop: jax.jit(jax.vmap(loop)), data(2))
    assert ["Monitor(axis_name=...)" in each.message for each in caplog.records] == [True]


def test_an_axis_name_that_no_map_has_is_an_error():
    with pytest.raises(InputError, match=r"has \['devise'\].* see are \['batch'\]"):
        records_of(lambda loop: jax.vmap(loop, axis_name="batch"), data(2), ("devise", "batch"))


def with_a_report_due_on_one_device():
    monitor, memory = Monitor([MetricsCallback("losses", report_every=2)]), MemoryLogger()
    minibatch = Minibatch(losses={"a": 3.0})

    def loop(learns):
        idle = monitor.init(minibatch=minibatch)
        state = jax.lax.cond(learns, lambda: monitor.observe(idle, minibatch=minibatch), lambda: idle)
        reporter.stream(monitor.drain(state, force=True)[1])

    with Reporter(monitor, [memory]) as reporter:
        jax.pmap(loop)(np.array([False, True]))
    assert [(record.run, record.scalars["losses/a/mean"]) for record in memory.records] == [(1, 3)]


def on_devices():
    def replicated(loop):
        return jax.pmap(jax.vmap(loop, axis_name="batch"), axis_name="device")

    for streams in (False, True):
        records = records_of(replicated, data(2, 3), ("device", "batch"), streams)
        assert [(record.step, record.num_runs) for record in records] == [(60, 1), (120, 1), (180, 1)]
        assert curves(records) == as_one_run(data(2, 3))
    assert_runs_are_apart(records_of(jax.pmap, data(2), streams=True), data(2))
    assert_runs_are_apart(records_of(replicated, data(2, 3), "batch", streams=True), data(2, 3))

    memory = MemoryLogger()
    with Reporter(Monitor([], axis_name="batch"), [memory]) as reporter:
        replicated(lambda score: reporter.stream({"score": score}))(np.arange(6.0).reshape(2, 3))
    assert [record.scalars["score"] for record in memory.records] == [1, 4]

    arrays = [np.concatenate(array, axis=-1) for array in data(2)]
    alone, trained = (
        as_one_run(data(2), level="all"),
        curves(train(MetricsCallback(), config=tiny_config())[1]),
    )
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("envs",))):
        split = jax.device_put(arrays, P(None, None, "envs"))
        for streams in (False, True):
            assert curves(records_of(jax.jit, split, streams=streams, level="all")) == alone
        for chosen in (None, mesh):
            records = train(MetricsCallback(), config=tiny_config(), mesh=chosen)[1]
            assert curves(records) == pytest.approx(trained, rel=1e-3, abs=1e-5)


@pytest.mark.slow
def test_pmap_and_explicit_meshes():
    output_of(python(__file__, XLA_FLAGS="--xla_force_host_platform_device_count=2"))


if __name__ == "__main__":
    with_a_report_due_on_one_device()
    on_devices()
