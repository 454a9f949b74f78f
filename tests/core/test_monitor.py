import logging
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rollscope import ALL, BASIC, NONE, Callback, Level, MetricsCallback, Minibatch, Monitor, Rollout, Stats
from tests.helpers import one_env, reports, scalars

pytestmark = pytest.mark.filterwarnings("ignore:Not logged")


def constant(reward, shape=(2, 3)):
    return Rollout(jnp.full(shape, reward, float), jnp.zeros(shape, bool), obs=jnp.ones((*shape, 3)))


def run(monitor, reward, updates):
    def update(state, _):
        return monitor.drain(monitor.observe(state, rollout=constant(reward)))

    return jax.lax.scan(update, monitor.init(rollout=constant(0.0)), length=updates)


@pytest.mark.heavy
def test_logging_compiles_once_however_many_episodes_end():
    monitor, traces = Monitor([MetricsCallback(ALL, percentiles=[50])]), []

    @jax.jit
    def update(state, rollout):
        traces.append(1)
        return monitor.drain(monitor.observe(state, rollout=rollout))

    state, counts = monitor.init(rollout=one_env([1] * 5)), []
    for ends in (0, 1, 2, 5):
        state, packet = update(state, one_env([1] * 5, range(ends)))
        counts.append(monitor.decode(packet)[0].scalars["episode/count"])
    assert (counts, len(traces)) == ([0, 1, 2, 5], 1)


@pytest.mark.heavy
@pytest.mark.parametrize("order", ["vmap of scan", "scan of vmap"])
def test_seeds_are_never_blended(order):
    monitor, rewards = Monitor([MetricsCallback("rollout_stats", report_every=2)]), jnp.array([1.0, 3.0])
    if order == "vmap of scan":
        packets = jax.vmap(lambda reward: run(monitor, reward, 4)[1])(rewards)
    else:
        update = jax.vmap(
            lambda state, reward: monitor.drain(monitor.observe(state, rollout=constant(reward)))
        )
        states = jax.vmap(lambda _: monitor.init(rollout=constant(0.0)))(rewards)
        packets = jax.lax.scan(lambda states, _: update(states, rewards), states, length=4)[1]
    found = [
        (each.run, each.step, each.scalars["rollout_batch/reward/mean"]) for each in monitor.decode(packets)
    ]
    assert found == [(0, 12, 1), (1, 12, 3), (0, 24, 1), (1, 24, 3)]


@pytest.mark.heavy
def test_seeds_may_each_have_a_state_of_their_own_under_shard_map():
    monitor, rewards = Monitor([MetricsCallback(ALL, percentiles=[50])]), jnp.array([1.0, 3.0])

    def loop(state, reward):
        return jax.lax.scan(
            lambda state, _: monitor.drain(monitor.observe(state, rollout=constant(reward))), state, length=2
        )[1]

    states = jax.vmap(lambda _: monitor.init(rollout=constant(0.0)))(rewards)
    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], ("seeds",)), jax.P("seeds")
    packets = jax.jit(jax.shard_map(jax.vmap(loop), mesh=mesh, in_specs=spec, out_specs=spec))(
        states, rewards
    )
    assert [record.scalars["rollout_batch/reward/p50"] for record in monitor.decode(packets)] == [1, 3, 1, 3]


def test_a_forced_drain_reports_the_last_updates_once():
    monitor = Monitor([MetricsCallback("rollout_stats", report_every=5)])
    state, packets = run(monitor, 1.0, 7)
    state, tail = monitor.drain(state, force=True)
    assert [record.step for record in monitor.decode(packets) + monitor.decode(tail)] == [30, 42]
    assert monitor.decode(monitor.drain(state, force=True)[1]) == []


def test_a_packet_does_not_grow_with_envs_or_steps():
    monitor = Monitor([MetricsCallback(ALL, percentiles=[5, 50], histograms=True)])

    def size(shape):
        packet = jax.eval_shape(lambda: monitor.drain(monitor.init(rollout=constant(0.0, shape)))[1])
        return [leaf.shape for leaf in jax.tree.leaves(packet.replace(samples=None))]

    assert size((4, 2)) == size((64, 32))
    assert len(size((4, 2))) == 1


def test_the_step_does_not_wrap():
    monitor = Monitor([MetricsCallback(NONE)])
    example = Rollout(*(jax.ShapeDtypeStruct((20_000, 10_000), dtype) for dtype in ("float32", bool)))

    @jax.jit
    def update(state):
        return monitor.drain(monitor.observe(state, rollout=jax.tree.map(jnp.zeros_like, example)))

    state, packet = update(monitor.init(rollout=example, step=2_000_000_000))
    assert monitor.decode(packet)[0].step == 2_200_000_000
    for _ in range(20):
        state, packet = update(state)
    assert monitor.decode(packet)[0].step == 6_200_000_000


@pytest.mark.heavy
def test_a_loop_without_rollouts_counts_its_updates_or_gives_its_step():
    monitor = Monitor([MetricsCallback("actor_extra,weights", report_every=2)])
    minibatch, params = Minibatch(log_ratio=jnp.full(2, 0.1)), {"w": jnp.ones(2)}
    state, records = monitor.init(minibatch=minibatch, params=params), []
    for step in (None, None, None, None, 2**33, 2**33 + 64, None):
        state = monitor.observe(monitor.observe(state, minibatch=minibatch, step=step), params=params)
        state, packet = monitor.drain(state)
        records += monitor.decode(packet)
    records += monitor.decode(monitor.drain(state, force=True)[1])
    assert [record.step for record in records] == [2, 4, 2**33 + 64, 2**33 + 65]
    # A drain may follow any gradient step, so it does not make the next one a first.
    assert ["policy/first_ratio_error" in record.scalars for record in records] == [True, False, False, False]


@pytest.mark.heavy
def test_percentiles_over_an_updates_minibatches_are_exact_up_to_the_documented_size():
    class Ratios(Callback):
        needs, percentiles = ("minibatch.log_ratio",), (10,)

        def measure(self, signals):
            return {"ratio": signals.minibatch.log_ratio}

    values = np.float32(np.random.default_rng(0).normal(size=(16, 4096)) + np.arange(16)[:, None])
    half, whole = (
        scalars(Ratios(), [{"minibatch": Minibatch(log_ratio=row)} for row in values[:n]]) for n in (8, 16)
    )
    assert half["ratio/p10"] == pytest.approx(np.percentile(values[:8], 10), rel=1e-6)
    assert (values <= whole["ratio/p10"]).mean() == pytest.approx(0.1, abs=0.01)


def test_a_report_empties_the_window():
    first, second = reports("rollout_stats", constant(1.0), constant(5.0))
    assert (first.scalars["rollout_batch/reward/mean"], second.scalars["rollout_batch/reward/mean"]) == (1, 5)


@pytest.mark.heavy
def test_x64_gives_the_same_keys_with_more_digits():
    callback, rollout = MetricsCallback(ALL, percentiles=[50], histograms=True), one_env([1, 2, 4], [1])
    single = scalars(callback, rollout)
    with jax.enable_x64():
        double = scalars(callback, rollout)
    assert double == pytest.approx(single)
    assert double["rollout_batch/reward/mean"] == pytest.approx(7 / 3, rel=1e-14)


class Hoard(Callback):
    needs = ("rollout.reward",)
    percentiles = (50,)

    def init(self, signals):
        return 0.0

    def observe(self, carry, signals):
        reward = signals.rollout.reward
        carry += reward.sum()
        return carry, {
            "hoard": Stats(carry, only="max"),
            "gain": Stats(reward, mask=reward > 0),
            "_all": reward,
        }

    def summarize(self, window):
        return {**window, "spread": window["_all"].max - window["_all"].min}


def test_a_callback_of_ones_own_has_a_carry_masks_and_private_values():
    _, second = reports(Hoard(), one_env([1, 1, 1]), one_env([-4, 2, 6]))
    assert second.scalars == {"hoard": 7, "gain/mean": 4, "gain/std": 2, "gain/p50": 4, "spread": 10}


def test_a_loop_may_have_signals_of_its_own():
    class Temperature(Callback):
        needs = ("sac.alpha",)

        def measure(self, signals):
            return {"alpha": Stats(signals.sac["alpha"], only="mean")}

    assert scalars(Temperature(), {"sac": {"alpha": 0.25}}) == {"alpha": 0.25}


def test_a_missing_signal_is_an_error_by_name_and_one_notice_under_a_preset():
    rollout = one_env([1])
    with pytest.raises(ValueError, match=r"ROLLOUT_OBS needs Rollout\.obs"):
        Monitor([MetricsCallback(BASIC | Level.ROLLOUT_OBS)]).init(rollout=rollout)
    for level in (ALL, BASIC, ALL & ~Level.HEALTH):
        with pytest.warns(UserWarning, match=r"Minibatch\(losses.* would add to LOSSES") as notices:
            Monitor([MetricsCallback(level)]).init(rollout=rollout)
        assert len(notices) == 1


def test_two_callbacks_with_one_key_are_refused_at_init():
    with pytest.raises(ValueError, match="Hoard and Hoard#2 both log"):
        Monitor([Hoard(), Hoard()]).init(rollout=one_env([1]))
    with pytest.raises(ValueError, match="both log 'episode/"):
        Monitor([MetricsCallback(ALL), MetricsCallback("episodes")]).init(rollout=one_env([1]))


def test_a_clash_that_only_the_host_reveals_loses_nothing(caplog):
    class Late(Callback):
        def summarize(self, window):
            return {"spread": 9}

    with caplog.at_level(logging.WARNING):
        (record,) = reports(None, one_env([1, 3]), monitor=Monitor([Hoard(), Late()]))
    assert (record.scalars["spread"], record.scalars["Late/spread"]) == (2, 9)
    assert "Two callbacks log 'spread'" in caplog.text


@pytest.mark.parametrize(
    ("signals", "message"),
    [
        ({"rollout": Rollout(np.ones(3), np.ones(3, bool))}, r"\[time, env, \.\.\.\]"),
        ({"rollout": Rollout(np.ones((3, 2)), np.ones((2, 3), bool))}, r"'terminated': \(2, 3\)"),
        ({"rollout": {"reward": 1}}, "must be a Rollout"),
        ({"rollout": one_env([1], obs=[1.0])}, "rollout_batch/obs: not among the examples"),
        ({"rollout": constant(1.0).replace(obs=None)}, "envs and agents"),
        ({"params": {"w": np.ones(2)}}, "params, of which `init` had no example"),
    ],
)
def test_bad_signals_are_named(signals, message):
    monitor = Monitor([MetricsCallback(ALL)])
    state = monitor.init(rollout=one_env([1], obs={"a": [1.0]}))
    with pytest.raises(ValueError, match=message):
        monitor.observe(state, **signals)


def test_bad_callbacks_are_named():
    class Vague(Callback):
        def measure(self, signals):
            return {}

    class Broken(Callback):
        needs: ClassVar = ("rollout",)

        def measure(self, signals):
            return {"x": 1 / 0}

    with pytest.raises(ValueError, match="Vague must say what it observes"):
        Monitor([Vague()])
    with pytest.raises(ValueError, match=r"instance of rollscope\.Callback"):
        Monitor([Hoard])
    with pytest.raises(ZeroDivisionError, match="callback Broken"):
        Monitor([Broken()]).init(rollout=one_env([1]))
