"""`report_every="auto"`. The clock is a test's own wherever the pace matters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rollscope import ALL, MetricsCallback, Minibatch, Monitor, Record, Reporter, Rollout
from rollscope.callbacks import CheckpointCallback, EvalCallback
from rollscope.callbacks.trainer.checkpoint_store import saved_steps
from rollscope.core.host.pace import Pace
from rollscope.core.host.stopwatch import Stopwatch
from rollscope.core.levels import NONE
from rollscope.integrations.scan import monitored_scan
from rollscope.integrations.shared.relay import Relay
from rollscope.loggers import MemoryLogger
from tests.helpers import tiny_config, train

pytestmark = pytest.mark.filterwarnings("ignore:Not logged")


@pytest.fixture
def no_time_passes(monkeypatch):
    """Reports then come only as often as a smooth curve needs them."""
    monkeypatch.setattr(Stopwatch, "training_seconds", lambda self: 0.0)


def moments_of_reports(updates, update_seconds, report_seconds, values, length_is_known=True):
    now, moments = 0.0, []
    pace = Pace("auto", updates * 10 if length_is_known else None, 0, lambda: now)
    for update in range(1, updates + 1):
        now += update_seconds
        if pace.due():
            now += report_seconds
            pace.note([Record(update * 10, dict.fromkeys(map(str, range(values)), 0.0))], report_seconds)
            moments.append(now)
    return np.array(moments)


@pytest.mark.parametrize("length_is_known", [True, False])
@pytest.mark.parametrize(("update_seconds", "report_seconds"), [(0.035, 0.008), (0.002, 0.05), (0.3, 0.02)])
def test_reports_take_about_a_hundredth_of_a_long_run(update_seconds, report_seconds, length_is_known):
    moments = moments_of_reports(
        round(900 / update_seconds), update_seconds, report_seconds, 230, length_is_known
    )
    assert 0.007 < len(moments) * report_seconds / moments[-1] < 0.015


@pytest.mark.parametrize("length_is_known", [True, False])
@pytest.mark.parametrize("updates", [3000, 100_000])
@pytest.mark.parametrize("values", [5, 230, 3000])
def test_no_minute_exceeds_what_wandb_advises(values, updates, length_is_known):
    moments = moments_of_reports(updates, 0.002, 1e-5, values, length_is_known)
    rows = (np.searchsorted(moments, moments + 60) - np.arange(len(moments))).max()
    assert rows < 1000
    assert rows * values < 100_000


def test_slow_updates_are_all_reported_and_a_short_run_gets_a_curve():
    assert len(moments_of_reports(300, 5.0, 0.01, 230)) == 300
    assert len(moments_of_reports(40, 0.001, 0.01, 230)) == 40
    assert len(moments_of_reports(500, 0.001, 0.01, 230)) == 50
    assert len(moments_of_reports(500, 0.001, 0.01, 230, length_is_known=False)) >= 40


def signals_of(update, scale=1.0):
    """Each update ends one episode, whose return is its index. Update 77 alone has a NaN."""
    rollout = Rollout(jnp.full((1, 1), update * scale), jnp.ones((1, 1), bool))
    return {"rollout": rollout, "minibatch": Minibatch({"actor": jnp.where(update == 77, jnp.nan, update)})}


def auto_monitor():
    return Monitor([MetricsCallback("episodes,losses,health", percentiles=[50], report_every="auto")])


def assert_every_update_counts_once(records, updates, scale=1.0):
    steps = [0] + [record.step for record in records]
    assert steps[-1] == updates
    for start, stop, record in zip(steps, steps[1:], records, strict=False):
        found, covered = record.scalars, np.arange(start, stop)
        assert (found["episode/count"], found["episode/total"]) == (stop - start, stop)
        assert found["episode/return/p50"] == pytest.approx(np.median(covered) * scale)
        assert found["losses/actor/mean"] == pytest.approx(covered[covered != 77].mean())
        assert [alarm.name for alarm in record.alarms] == ["nonfinite"] * (77 in covered)


@pytest.mark.heavy
@pytest.mark.parametrize("scales", [1.0, [1.0, 3.0]])
def test_a_python_loop_adapts_without_compiling_again(scales, no_time_passes):
    monitor, memory, compiled = auto_monitor(), MemoryLogger(), []

    def update(state, scale, index):
        return monitor.drain(monitor.observe(state, **signals_of(index, scale)))

    def init(_):
        return monitor.init(**signals_of(0))

    if np.ndim(scales):
        init, update = jax.vmap(init), jax.vmap(update, (0, 0, None))
    update, scales = jax.jit(update, donate_argnums=0), jnp.array(scales)
    state = init(scales)
    with Reporter(monitor, [memory], total_steps=203) as reporter:
        for index in range(203):
            state, packet = update(state, scales, index)
            reporter.report(packet)
            compiled.append(reporter.stopwatch.compiling.seconds)
    assert compiled[10] == compiled[-1]
    assert len(memory.records) == 52 * scales.size
    for run, scale in enumerate(scales.ravel().tolist()):
        assert_every_update_counts_once([each for each in memory.records if each.run == run], 203, scale)


@pytest.mark.heavy
def test_a_logged_value_belongs_to_the_latest_update_though_that_is_not_yet_reported(no_time_passes):
    monitor, memory = auto_monitor(), MemoryLogger()
    state = monitor.init(**signals_of(0))
    with Reporter(monitor, [memory], total_steps=1000) as reporter:
        for index in range(5):
            state, packet = monitor.drain(monitor.observe(state, **signals_of(index)))
            reporter.report(packet)
        reporter.log({"score": 1})
        reporter.report(monitor.drain(state, force=True)[1])
    assert [(each.step, each.scalars.get("episode/count")) for each in memory.records] == [
        (1, 1),
        (5, None),
        (5, 4),
    ]
    assert monitor.decode(packet)[0].scalars["episode/return/p50"] == 4


@pytest.mark.heavy
@pytest.mark.parametrize("how", ["monitored_scan", "streamed", "by hand"])
def test_a_compiled_scan_takes_its_interval_from_its_length_and_says_so(how):
    monitor, memory = auto_monitor(), MemoryLogger()

    def by_hand(state, index):
        return monitor.drain(monitor.observe(state, **signals_of(index)))

    def scan(stream):
        if how == "by hand":
            return jax.lax.scan(by_hand, monitor.init(**signals_of(0)), jnp.arange(250))[1]
        options = {"minibatch_axes": 0, "stream": stream}
        return monitored_scan(
            monitor, lambda _, index: (0, signals_of(index)), 0, jnp.arange(250), **options
        )[2]

    with Reporter(monitor, [memory]) as reporter, pytest.warns(UserWarning, match="so it is 3 here"):  # noqa: PT031
        if packets := scan(reporter if how == "streamed" else None):
            reporter.report(packets)
    assert len(memory.records) == 84
    assert_every_update_counts_once(memory.records, 250)


@pytest.mark.heavy
def test_an_integration_adapts(no_time_passes):
    memory = MemoryLogger()
    relay = Relay(memory, auto_monitor().callbacks[0], None)
    with relay.running({}, total_steps=203):
        for index in range(203):
            reduced = {"theirs/mean": index, "theirs/std": 1.0, "theirs/max": -index, "rate": index}
            signals = signals_of(index)
            stacked = jax.tree.map(np.atleast_1d, signals.pop("minibatch").replace(valid=True))
            relay.update(index + 1, {NONE: reduced}, minibatch=stacked, **signals)
    assert len(memory.records) == 52
    assert_every_update_counts_once(memory.records, 203)
    found = [memory.records[1].scalars[key] for key in ("theirs/mean", "theirs/std", "theirs/max", "rate")]
    assert found == pytest.approx([2.5, np.std([0, 2, 1, 3, 2, 4, 3, 5]), -1, 4])


@pytest.mark.heavy
def test_a_signal_that_is_seldom_observed_keeps_its_percentiles(no_time_passes):
    monitor, memory = (
        Monitor([MetricsCallback("weights", percentiles=[50], report_every="auto")]),
        MemoryLogger(),
    )
    params = {"w": jnp.arange(8192.0)}
    state = monitor.init(params=params)
    with Reporter(monitor, [memory], total_steps=10**6) as reporter:
        for step in range(1, 300):
            state, packet = monitor.drain(
                monitor.observe(state, step=step, params=params if step == 2 else None)
            )
            reporter.report(packet)
    assert [record.scalars.get("weights/p50") for record in memory.records] == [None, 4095.5]


@pytest.mark.heavy
def test_a_scan_reports_what_was_observed_before_it():
    monitor = auto_monitor()
    state = monitor.observe(monitor.init(**signals_of(0)), **signals_of(0))
    with pytest.warns(UserWarning, match="so it is 1 here"):
        _, after, packets = monitored_scan(
            monitor,
            lambda _, index: (0, signals_of(index)),
            0,
            jnp.arange(1, 3),
            state=state,
            minibatch_axes=0,
        )
    assert_every_update_counts_once(monitor.decode(packets), 3)
    assert jax.tree.structure(after) == jax.tree.structure(state)


@pytest.mark.heavy
def test_the_trainer_adapts_and_still_evaluates_and_saves_on_time(no_time_passes, tmp_path):
    config = tiny_config(updates=200)
    _, singles = train(MetricsCallback("episodes,losses"), config=config)
    saver = CheckpointCallback(tmp_path, 101 * 128, best_key=None)
    _, records = train(
        MetricsCallback(ALL, report_every="auto"), EvalCallback(75 * 128, 2), saver, config=config
    )
    assert [each.step // 128 for each in records if "eval/episode/count" in each.scalars] == [75, 150, 200]
    assert saved_steps(tmp_path) == [101 * 128, 200 * 128]

    reports = [each for each in records if "episode/count" in each.scalars]
    assert 50 <= len(reports) <= 55
    assert sum(each.scalars["episode/count"] for each in reports) == reports[-1].scalars["episode/total"]
    assert reports[1].step == 5 * 128
    for key, merge in (("episode/count", sum), ("losses/critic/mean", np.mean)):
        assert reports[1].scalars[key] == pytest.approx(
            merge([each.scalars[key] for each in singles[1:5]]), rel=1e-3
        )
