"""Audits, on rollouts whose advantages come from NumPy. tests/test_planted_bugs.py has them in training."""

import jax
import numpy as np
import pytest
from flax import serialization

from rollscope import MetricsCallback, Minibatch, Monitor, Reporter, Rollout
from rollscope.callbacks import AlarmError, HealthConfig
from rollscope.callbacks.health.audits.products import Products
from rollscope.diagnosis.alarms import CONSEQUENCES, AlarmName
from tests.helpers import reports

pytestmark = pytest.mark.filterwarnings("ignore:Not logged")

MONITOR = Monitor([MetricsCallback("health")])
TIME, ENVS = 24, 16


def steps(seed, bug=None, gamma=0.97, decay=0.8, scale=0.5):
    """The fields of a rollout, with GAE in float64."""
    rng = np.random.default_rng(seed)
    reward, final = rng.normal(size=(2, TIME, ENVS))
    value = 5 + np.cumsum(0.1 * rng.normal(size=(TIME + 1, ENVS)), axis=0)
    terminated = rng.random((TIME, ENVS)) < 0.04
    truncated = (rng.random((TIME, ENVS)) < 0.04) & ~terminated
    advantage = np.zeros((TIME + 1, ENVS))
    for t in reversed(range(TIME)):
        ended = (terminated[t] | truncated[t]) & (bug != "ends ignored")
        bootstrap = (value[t] + 0.1 * final[t]) * truncated[t] * (bug != "time limit")
        error = scale * reward[t] + gamma * np.where(ended, bootstrap, value[t + 1]) - value[t]
        advantage[t] = error + gamma * decay * ~ended * advantage[t + 1]
    floats = {"reward": reward, "value": value[:-1], "advantage": advantage[:-1]}
    floats["value_target"] = floats["value"] + floats["advantage"]
    return {"terminated": terminated, "truncated": truncated} | jax.tree.map(np.float32, floats)


def run(rollouts, monitor=MONITOR):
    return reports(None, *(Rollout(**fields) for fields in rollouts), monitor=monitor)


def fired(records):
    return [(update, alarm.name) for update, record in enumerate(records, 1) for alarm in record.alarms]


def states(records):
    return {state.alarm: (state.status, state.detail) for record in records for state in record.checks}


def test_every_alarm_has_a_place_among_the_causes():
    assert set(CONSEQUENCES) == set(AlarmName.__args__)
    order = list(CONSEQUENCES)
    assert all(order.index(cause) < order.index(each) for cause in order for each in CONSEQUENCES[cause])


def test_products_fit_what_numpy_fits():
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, 500))
    y, kept = 3 + 2 * x - z + 0.1 * noise, rng.random(500) < 0.7
    columns = {"x": np.where(kept, x, np.nan), "y": y, "z": z}
    products = jax.device_get(Products.of(kept, **columns))
    weights, residual = products.fit(*products.terms("y", "one", "x", "z"))
    wanted, (squares,), *_ = np.linalg.lstsq(np.stack([x**0, x, z], axis=1)[kept], y[kept])
    assert weights == pytest.approx(wanted, rel=1e-4)
    assert (products.count, products.square(residual)) == pytest.approx(
        (kept.sum(), squares / kept.sum()), rel=1e-2
    )


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("gamma", "decay", "scale"), [(0.97, 0.8, 0.5), (0.999, 1, 20), (0.9, 0, 1), (1, 0.95, 0.1)]
)
def test_gamma_and_lambda_are_inferred(gamma, decay, scale):
    records = run(steps(seed, None, gamma, decay, scale) for seed in range(4))
    assert fired(records) == []
    assert states(records)["advantage_mismatch"] == ("passed", f"γ = {gamma}, λ = {decay}, rewards × {scale}")


def test_nothing_is_inferred_from_rewards_that_were_clipped():
    records = run({**fields, "reward": fields["reward"] ** 3} for fields in map(steps, range(4)))
    assert (fired(records), states(records)["advantage_mismatch"][0]) == ([], "undecided")


def test_checks_that_lack_signals_say_which():
    found = states(run([steps(0)]))
    assert found["random_key_reused"] == ("not run", "rollout.action, rollout.log_prob")
    assert found["kl_spike"] == ("not run", "minibatch.log_ratio")


@pytest.mark.parametrize("every", [1, 5])
def test_an_audit_fires_once_whatever_the_interval(every):
    monitor = MONITOR if every == 1 else Monitor([MetricsCallback("health", report_every=every)])
    records = run((steps(seed, "ends ignored") for seed in range(40)), monitor)
    assert fired(records) == [(1, "advantage_mismatch")]


def test_a_restored_carry_knows_what_has_fired():
    rollouts = [Rollout(**steps(seed, "ends ignored")) for seed in range(2)]
    fresh = MONITOR.init(rollout=rollouts[0])
    saved = serialization.to_bytes(MONITOR.observe(fresh, rollout=rollouts[0]).carry)
    state = MONITOR.observe(
        fresh.replace(carry=serialization.from_bytes(fresh.carry, saved)), rollout=rollouts[1]
    )
    records = MONITOR.decode(MONITOR.drain(state)[1])
    assert (fired(records), states(records)["advantage_mismatch"][0]) == ([], "failed")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("together", "name"),
    [(lambda *pair: dict(zip("ab", pair, strict=True)), "b"), (lambda *pair: np.stack(pair, axis=-1), "[1]")],
)
def test_the_agent_with_the_bug_is_named(together, name):
    (record,) = run([jax.tree.map(together, steps(0), steps(1, "ends ignored"))])
    (alarm,) = record.alarms
    assert alarm.message.startswith(f"For {name}: The advantages ignore the ends")


@pytest.mark.heavy
@pytest.mark.parametrize("bug", [None, "ends ignored"])
def test_steps_that_are_not_valid_may_hold_anything(bug):
    valid = np.broadcast_to(np.arange(TIME)[:, None] < np.arange(ENVS) + 12, (TIME, ENVS))
    fields = {
        name: np.where(valid, array, np.nan) if array.dtype == np.float32 else array
        for name, array in steps(0, bug).items()
    }
    assert fired(run([{**fields, "valid": valid}])) == [(1, "advantage_mismatch")] * bool(bug)


@pytest.mark.heavy
def test_each_seed_has_its_own_verdict():
    def once(rollout):
        return MONITOR.drain(MONITOR.observe(MONITOR.init(rollout=rollout), rollout=rollout))[1]

    both = jax.tree.map(lambda *pair: np.stack(pair), steps(0), steps(1, "ends ignored"))
    records = MONITOR.decode(jax.vmap(once)(Rollout(**both)))
    assert [[alarm.name for alarm in record.alarms] for record in records] == [[], ["advantage_mismatch"]]


def test_a_remark_never_ends_a_run_and_a_bug_does():
    monitor = Monitor([MetricsCallback("health", health=HealthConfig(action="raise"))])

    def report(bug):
        rollout = Rollout(**steps(0, bug))
        packet = monitor.drain(monitor.observe(monitor.init(rollout=rollout), rollout=rollout))[1]
        with Reporter(monitor, []) as reporter:
            reporter.report(packet)
        return fired(monitor.decode(packet))

    assert report("time limit") == [(1, "time_limit_as_terminal")]
    with pytest.raises(AlarmError, match="ignore the ends"):
        report("ends ignored")


@pytest.mark.heavy
def test_a_symptom_points_to_a_cause_that_fired_long_before():
    def update(seed):
        minibatches = (Minibatch(log_ratio=np.float32([x])) for x in (0, 2 * (seed == 6)))
        return [Rollout(**steps(seed, "ends ignored")), *({"minibatch": each} for each in minibatches)]

    records = reports(None, *map(update, range(7)), monitor=MONITOR)
    assert fired(records) == [(1, "advantage_mismatch"), (7, "kl_spike")]
    assert records[-1].alarms[0].message.endswith("follows from advantage_mismatch, so mend that first.")


@pytest.mark.heavy
def test_a_bandit_is_no_env_that_fails_to_reset_or_to_react():
    def pulls(seed):
        action = np.random.default_rng(seed).integers(3, size=(TIME, ENVS))
        always = np.ones((TIME, ENVS), bool)
        return {
            "reward": np.float32(action == 1),
            "terminated": always,
            "obs": np.float32(always),
            "action": action,
        }

    assert fired(run(map(pulls, range(33)))) == []


@pytest.mark.heavy
@pytest.mark.parametrize(("late", "expected"), [(False, []), (True, ["action_ignored"])])
def test_a_force_that_shows_only_in_positions_is_not_a_late_action(late, expected):
    force = np.random.default_rng(0).normal(size=(64, ENVS, 1))
    speed = np.cumsum(force, axis=0) - force
    obs = np.roll(speed, 1, axis=0) if late else np.cumsum(speed, axis=0) - speed
    nothing = np.zeros((60, ENVS), "float32")
    fields = {"reward": nothing, "terminated": nothing > 0, "obs": obs[4:], "action": force[4:]}
    assert [name for _, name in fired(run([fields]))] == expected


@pytest.mark.heavy
@pytest.mark.parametrize(("rounded", "expected"), [(False, [(1, "first_ratio_error")]), (True, [])])
def test_sixteen_bits_excuse_a_small_first_ratio_error_even_when_cast_back(rounded, expected):
    fields = steps(0)
    value = fields["value"][0].astype(jax.numpy.bfloat16).astype("float32") if rounded else fields["value"][0]
    minibatch = Minibatch(log_ratio=np.full(ENVS, 0.02, "float32"), value=value)
    assert fired(reports(None, [Rollout(**fields), {"minibatch": minibatch}], monitor=MONITOR)) == expected


@pytest.mark.heavy
@pytest.mark.parametrize(("breaks", "expected"), [(False, []), (True, ["in obs of env 3"])])
def test_minus_infinity_in_an_observation_is_a_mask_unless_it_breaks_the_network(breaks, expected):
    fields, obs = steps(0), np.random.default_rng(0).normal(size=(TIME, ENVS, 2))
    obs[5, 3, 1], fields["value"][5, 3] = -np.inf, np.nan if breaks else fields["value"][5, 3]
    (record,) = run([{**fields, "obs": obs}])
    assert len(record.alarms) == len(expected)
    assert all(words in alarm.message for words, alarm in zip(expected, record.alarms, strict=True))


def test_a_time_limit_that_always_falls_on_the_last_step_is_seen():
    fields, last = steps(0, "time limit"), np.arange(TIME)[:, None] == np.full(ENVS, TIME - 1)
    # The steps that were truncated had no bootstrap, so they pass as terminated.
    fields["terminated"] = (fields["terminated"] | fields["truncated"]) & ~last
    wrong = fields["advantage"][-1] - (0.5 * fields["reward"][-1] - fields["value"][-1])
    for t in reversed(range(TIME)):
        fields["advantage"][t] -= wrong
        wrong *= 0.97 * 0.8 * ~fields["terminated"][t - 1]
    assert fired(run([{**fields, "truncated": last}])) == [(1, "time_limit_as_terminal")]


def test_a_loop_of_single_steps_is_given_time_to_find_a_reward():
    nothing = {"reward": np.zeros((1, 1), "float32"), "terminated": np.zeros((1, 1), bool)}
    assert fired(run([nothing] * 64)) == []


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("learning", "alarm"),
    [({"updates": {"w": 0.0}}, "learning_rate"), ({"updates": {"w": 1.0}}, "params_not_updated"), ({}, None)],
)
def test_parameters_that_stand_still_are_explained_by_the_updates(learning, alarm):
    update = {"minibatch": Minibatch(grads={"w": 1.0}, **learning), "params": {"w": 1.0}}
    assert [name for _, name in fired(reports(None, *[update] * 25, monitor=MONITOR))] == [alarm] * bool(
        alarm
    )
