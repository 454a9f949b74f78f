"""The logic of alarms, on signals made by hand. test_planted_faults.py has them in real training."""

import jax
import numpy as np
import optax
import pytest
from flax import serialization

from rollscope import MetricsCallback, Minibatch, Monitor, Reporter, Rollout
from rollscope.callbacks import AlarmError, HealthConfig
from rollscope.integrations.optax import watch
from rollscope.loggers import (
    ConsoleLogger,
    JsonlLogger,
    MemoryLogger,
    TensorBoardLogger,
    WandbLogger,
    read_jsonl,
)
from tests.helpers import one_env, reports
from tests.readback import read_tensorboard, read_wandb

pytestmark = pytest.mark.filterwarnings("ignore:Not logged")

MONITOR = Monitor([MetricsCallback("health")])


def update(rollout_last=False, **faults):
    """One update's signals, with NaN at the given indices of the given arrays."""

    def array(name, *shape):
        values = np.full(shape, 0.001, "float32")
        values[faults.get(name, slice(0))] = np.nan
        return values

    steps = {name: array(name, 5, 4) for name in ("reward", "action", "value", "advantage")}
    rollout = Rollout(terminated=np.zeros((5, 4), bool), obs={"pos": array("obs", 5, 4, 2)}, **steps)
    minibatch = Minibatch(
        losses={"critic": array("loss", 1)[0]},
        grads={"a": array("grad_a", 2), "b": array("grad_b", 2)},
        updates={"a": array("update_a", 2), "b": array("update_b", 2)},
    )
    signals = [{"rollout": rollout}, {"minibatch": minibatch}][:: -1 if rollout_last else 1]
    return [*signals, {"params": {"a": array("param", 2)}}]


ALL_OF = slice(None)
EFFECTS = {"loss": 0, "grad_a": 0, "grad_b": 0, "update_a": 0, "param": 0}


@pytest.mark.heavy
@pytest.mark.parametrize("rollout_last", [False, True])
@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        (
            {"reward": (2, 3), "advantage": ALL_OF, **EFFECTS},
            "step 32, the first non-finite value appeared in reward of env 3",
        ),
        (
            {"obs": (1, 2, 1), "action": (1, 2), "reward": (slice(1, 5), 2), **EFFECTS},
            "obs/pos of env 2. The env",
        ),
        ({"action": (1, 2), "reward": (1, 2), "obs": (2, 2), **EFFECTS}, "action of env 2. The network"),
        (
            {"advantage": (slice(0, 3), 1), **EFFECTS},
            "step 32, the first non-finite value appeared in advantage of env 1",
        ),
        (EFFECTS, "losses/critic"),
        ({"grad_b": 0, "update_a": 0, "update_b": 0, "param": 0}, "the gradient of b. The loss was finite"),
        ({"update_a": 0, "param": 0}, "the update of a. The gradients were finite"),
        ({"param": 0}, "the parameters a"),
    ],
)
def test_the_cause_is_named_and_not_its_effects(faults, expected, rollout_last):
    aftermath = update(rollout_last, action=ALL_OF, value=ALL_OF, **EFFECTS)
    one_report = update(rollout_last) + update(rollout_last, **faults) + aftermath
    first, second = reports(None, one_report, aftermath, monitor=MONITOR)
    (alarm,) = first.alarms
    assert (alarm.name, second.alarms) == ("nonfinite", [])
    assert expected in alarm.message


@pytest.mark.heavy
@pytest.mark.parametrize("watched", [False, True])
def test_a_gradient_is_blamed_before_the_next_minibatchs_loss(watched):
    optimizer, signals = watch(optax.sgd(1)), [{"rollout": one_env([0])}]
    state = optimizer.init({"w": np.ones(1)})
    for loss, gradient in [(1.0, 1.0), (1.0, np.nan), (np.nan, np.nan)]:
        grads = {"w": np.float32([gradient])}
        _, state = optimizer.update(grads, state)
        signals.append({"minibatch": Minibatch({"actor": loss}, grads=None if watched else grads)})
    (record,) = reports(None, signals + [{"optimizer": state}] * watched, monitor=MONITOR)
    assert "the gradient of w" in record.alarms[0].message


def moved(kl):
    return [one_env([0]), *({"minibatch": Minibatch(log_ratio=np.float32([x]))} for x in (0, kl))]


def test_an_alarm_fires_once_until_it_clears():
    callback = MetricsCallback("health", health=HealthConfig(patience=2))
    records = reports(callback, *map(moved, [0, 2, 2, 0, 2, 0, 0, 100]))
    assert [index for index, record in enumerate(records) if record.alarms] == [1, 7]


def test_a_nan_is_reported_again_as_soon_as_patience_has_run_out():
    callback = MetricsCallback("health", health=HealthConfig(patience=2))
    records = reports(callback, *(one_env([reward]) for reward in [np.nan, 0, 0] * 2 + [np.nan, 0, np.nan]))
    assert [index for index, record in enumerate(records) if record.alarms] == [0, 3, 6]


def earning(reward, kl=0, first_ratio=0):
    minibatches = ({"minibatch": Minibatch(log_ratio=np.float32([x]))} for x in (first_ratio, kl))
    return [one_env([reward] * 50), *minibatches]


def fired(records):
    return [(index, alarm.name) for index, record in enumerate(records) for alarm in record.alarms]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("settings", "before", "after", "when"),
    [({}, 1, 1, [6]), ({}, 9, 9, []), ({}, 9, -20, [7]), ({"max_kl": 0.25}, 9, 9, [6])],
)
def test_a_spike_of_a_policy_that_has_improved_matters_only_if_the_gain_is_lost(
    settings, before, after, when
):
    callback = MetricsCallback("health", health=HealthConfig(**settings))
    updates = [*map(earning, [1] * 3 + [before] * 3), earning(before, kl=2), earning(after), earning(after)]
    assert fired(reports(callback, *updates)) == [(index, "kl_spike") for index in when]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("errors", "when"),
    [(np.geomspace(1e-3, 0.45, 20), []), ([0, 0.05], [1]), ([1e-3] * 10 + [0.05], [10]), ([0.05] * 30, [0])],
)
def test_rounding_may_creep_into_the_first_ratio_and_a_bug_may_not(errors, when):
    records = reports(None, *(earning(1, first_ratio=np.log1p(each)) for each in errors), monitor=MONITOR)
    assert fired(records) == [(index, "first_ratio_error") for index in when]


@pytest.mark.heavy
def test_a_packet_gives_the_same_alarms_however_often_and_beside_whichever_run_it_is_decoded():
    def step(state, signals):
        for each in signals:
            state = MONITOR.observe(state, **(each if isinstance(each, dict) else {"rollout": each}))
        state, packet = MONITOR.drain(state)
        (record,), (again,) = MONITOR.decode(packet), MONITOR.decode(packet)
        assert record == again
        return state, record

    rollout, minibatch, _ = earning(1)
    states, records = [MONITOR.init(rollout=rollout, **minibatch)] * 2, [[], []]
    for update in range(4):
        for run, kl in enumerate([2 * (update >= 1), 2 * (update >= 2)]):
            states[run], record = step(states[run], earning(1 + run, kl))
            records[run].append(record)
    assert list(map(fired, records)) == [[(1, "kl_spike")], [(2, "kl_spike")]]


@pytest.mark.heavy
def test_a_report_of_more_updates_than_it_has_rows_loses_no_spike_and_no_nan():
    updates = [earning(np.nan if index == 3 else 1, kl=2 * (index == 1)) for index in range(100)]
    (record,) = reports(None, [signals for each in updates for signals in each], monitor=MONITOR)
    assert [alarm.name for alarm in record.alarms] == ["nonfinite", "kl_spike"]
    assert record.alarms[0].message.startswith("At step 151,")


@pytest.mark.heavy
@pytest.mark.parametrize(("pace", "first_alarm"), [(0, 19), (-0.3, 19), (0.02, 19), (0.3, 49)])
def test_a_critic_may_explain_nothing_until_it_has_learnt_the_mean_of_its_targets(pace, first_alarm):
    def rollout(update):
        target = np.resize(np.float32([6, 14]), (8, 4))
        value = np.full_like(target, min(pace * update, 10))
        ends = np.zeros(target.shape, bool)
        return [{"rollout": Rollout(np.ones_like(target), ends, value=value, value_target=target)}]

    records = reports(None, *map(rollout, range(60)), monitor=MONITOR)
    names = [[alarm.name for alarm in record.alarms] for record in records]
    assert [at for at, each in enumerate(names) if "critic_explains_nothing" in each] == [first_alarm]


def idle(is_idle):
    return {"activations": {"layer": np.float32([[0, 0], [1, 1]]) * (not is_idle)}}


@pytest.mark.heavy
@pytest.mark.parametrize(("idle_updates", "expected"), [([68], []), (range(68, 100), ["dormant_units"])])
def test_updates_whose_rows_were_lost_do_not_count_as_faulty(idle_updates, expected):
    updates = [[one_env([index]), idle(index in idle_updates)] for index in range(100)]
    records = reports(None, updates[0], [each for update in updates[1:] for each in update], monitor=MONITOR)
    assert [name for _, name in fired(records)] == expected


@pytest.mark.heavy
def test_a_standing_alarm_fires_once_beside_decode_and_after_a_resume_from_an_earlier_state():
    monitor, memory = Monitor([MetricsCallback("health", report_every="auto")]), MemoryLogger()
    signals = {"rollout": one_env([-np.inf]), "minibatch": Minibatch(learning_rate=-1.0)}
    update, states = jax.jit(lambda state: monitor.drain(monitor.observe(state, **signals))), []
    with Reporter(monitor, memory, total_steps=5000) as reporter:
        for _ in range(300):
            state, packet = update(states[-1] if states else monitor.init(**signals))
            states.append(state)
            monitor.decode(packet)
            reporter.report(packet)
    assert fired(memory.records) == [(0, "nonfinite"), (0, "learning_rate")]

    saved, later = serialization.to_bytes(states[5].carry), Monitor([MetricsCallback("health")])
    state = later.init(**signals)
    state = later.observe(state.replace(carry=serialization.from_bytes(state.carry, saved)), **signals)
    assert fired(later.decode(later.drain(state)[1])) == []


@pytest.mark.heavy
@pytest.mark.parametrize(("dtype", "expected"), [("float32", ["first_ratio_error"]), ("float16", [])])
def test_parameters_in_16_bits_excuse_a_small_first_ratio_error(dtype, expected):
    update = [*earning(1, first_ratio=0.03), {"params": {"w": np.ones(2, dtype)}}]
    assert [name for _, name in fired(reports(None, update, monitor=MONITOR))] == expected


def test_a_warm_up_whose_steps_are_skipped_may_have_a_rate_of_zero():
    skipped = {"minibatch": Minibatch(learning_rate=0.0, valid=np.False_)}
    assert fired(reports(None, *[skipped] * 10, monitor=MONITOR)) == []


@pytest.mark.parametrize("settings", [{"max_kl": 10}, {"ignore": ["kl_spike"]}])
def test_thresholds_are_configurable(settings):
    assert reports(MetricsCallback("health", health=HealthConfig(**settings)), moved(2))[0].alarms == []


def test_alarms_come_out_of_decode_when_a_minibatch_is_observed_in_parts():
    monitor = Monitor([MetricsCallback("health", health=HealthConfig(ignore=["nonfinite"]))])
    state = monitor.init(minibatch=Minibatch(log_ratio=np.float32([0]), entropy=1.0))
    for part in (Minibatch(entropy=1.0), Minibatch(log_ratio=np.float32([2]))):
        state = monitor.observe(state, minibatch=part)
    (record,) = monitor.decode(monitor.drain(state)[1])
    assert [alarm.name for alarm in record.alarms] == ["kl_spike"]


def report_a_spike(action, loggers):
    monitor = Monitor([MetricsCallback("health", health=HealthConfig(action=action))])
    rollout, *minibatches = moved(2)
    state = monitor.observe(monitor.init(rollout=rollout, **minibatches[0]), rollout=rollout)
    for signals in minibatches:
        state = monitor.observe(state, **signals)
    with Reporter(monitor, loggers) as reporter:
        reporter.report(monitor.drain(state)[1])
    return reporter.stop_reason


@pytest.mark.heavy
def test_an_alarm_reaches_every_destination_even_when_it_raises(tmp_path, capfd):
    loggers = [
        TensorBoardLogger(tmp_path / "tb"),
        WandbLogger(dir=tmp_path),
        JsonlLogger(tmp_path / "m.jsonl"),
    ]
    with pytest.raises(AlarmError, match="lower learning rate") as raised:
        report_a_spike("raise", [*loggers, ConsoleLogger()])
    message = str(raised.value)
    assert next(iter(read_jsonl(tmp_path / "m.jsonl"))).alarms[0].message == message
    for tracker in (read_tensorboard(tmp_path / "tb"), read_wandb(tmp_path)):
        assert message in tracker.texts["alarms/kl_spike"][0][1]
    assert message in " ".join("".join(capfd.readouterr()).split())


def test_warn_goes_on_and_stop_stops():
    assert (report_a_spike("warn", []), report_a_spike("stop", [])) == (None, "the alarm kl_spike fired")
