"""Raw samples, from the device to an alarm. The advantages of these rollouts come from NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

from rollscope import MetricsCallback, Minibatch, Monitor, Reporter, Rollout, monitored_scan
from rollscope.callbacks import AlarmError, HealthConfig
from rollscope.core.records import CheckState
from rollscope.diagnosis import memory
from rollscope.diagnosis.alarms import CONSEQUENCES, AlarmName
from rollscope.integrations.optax import watch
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
    return {each.stage: (each.status, each.detail) for record in records for each in record.stages}


def test_every_alarm_has_a_place_among_the_causes():
    assert set(CONSEQUENCES) == set(AlarmName.__args__)
    order = list(CONSEQUENCES)
    assert all(order.index(cause) < order.index(each) for cause in order for each in CONSEQUENCES[cause])


@pytest.fixture
def replayed(monkeypatch):
    """The samples that reach the stages."""
    samples, replay = [], memory.replay

    def spy(latest, **options):
        samples.append(latest[-1])
        return replay(latest, **options)

    monkeypatch.setattr(memory, "replay", spy)
    return samples


def numbered(update, seed=0.0, truncates=False):
    """Signals that say which update, step and seed they are from."""
    reward, ends = jnp.full((4, 2), update + seed), jnp.zeros((4, 2), bool)
    step = jnp.arange(6.0)[:, None] * jnp.ones(3)
    minibatch = Minibatch(log_ratio=0 * step, advantage=step, grads={"w": step}, updates={"w": -step})
    return {"rollout": Rollout(reward, ends, ends | truncates), "minibatch": minibatch}


@pytest.mark.heavy
@pytest.mark.parametrize(("every", "streams"), [(1, False), (7, False), (7, True)])
def test_one_scan_of_seeds_hands_over_every_sample_whole(every, streams, replayed):
    monitor = Monitor([MetricsCallback("health", report_every=every)])

    def train(seed):
        def update(_, index):
            return 0, numbered(index, seed, truncates=(index == 100) | (index == 110))

        options = {"minibatch_axes": 1, "stream": reporter if streams else None}
        return monitored_scan(monitor, update, 0, jnp.arange(1030), **options)[2]

    with Reporter(monitor, []) as reporter:
        if packets := jax.vmap(train)(jnp.array([0.0, 0.5])):
            reporter.report(packets)
            assert all(ring.words.shape[1] == 1 for ring in packets.samples.reducers.values())
    expected = sorted([100, *(2**power - 1 for power in range(11))])
    assert sorted(sample.rollout["reward"][0, 0] for sample in replayed) == [
        update + seed for update in expected for seed in (0, 0.5)
    ]
    for sample in replayed:
        assert (sample.update, sample.num_steps) == (int(sample.rollout["reward"][0, 0]), 6)
        assert sample.minibatches["advantage"][:, 0].tolist() == [0, 1, 2, 5]
        assert sample.optimiser["update"][:, 0].tolist() == [0, -1, -2, -3, -4, -5]


@pytest.mark.heavy
@pytest.mark.parametrize("streams", [False, True])
def test_a_very_long_scan_or_report_keeps_the_first_sample_and_the_last(streams, replayed):
    monitor, updates = Monitor([MetricsCallback("health", report_every=512)]), 512 * (1 if streams else 80)

    def update(_, index):
        return 0, {"rollout": numbered(index)["rollout"]}

    with Reporter(monitor, []) as reporter:
        stream = reporter if streams else None
        if packets := monitored_scan(monitor, update, 0, jnp.arange(updates), stream=stream)[2]:
            reporter.report(packets)
    assert (replayed[0].update, replayed[-1].update, len(replayed)) == (0, updates - 1, 8 if streams else 64)


def test_a_samples_size_does_not_grow_with_the_envs_the_image_or_the_model():
    def size(envs, side, weights):
        step, image = (jax.ShapeDtypeStruct((64, envs, *more), "float32") for more in ((), (side, side, 3)))
        params = [jax.ShapeDtypeStruct((weights, 100), "float32")] * (weights // 50)
        rows = jax.ShapeDtypeStruct((16 * envs,), "float32")
        signals = {
            "rollout": Rollout(step, step, obs=image, action=step, value=step, advantage=step),
            "minibatch": Minibatch(log_ratio=rows, advantage=rows, grads=params, updates=params),
            "params": params,
        }
        state = jax.eval_shape(lambda: MONITOR.init(**signals))
        return sum(4 * leaf.size for leaf in jax.tree.leaves(state.samples))

    assert size(64, 32, 100) == size(4096, 84, 1000) < 400_000


@pytest.mark.heavy
def test_a_watched_optimiser_gives_its_first_steps_and_the_sum_of_all(replayed):
    optimizer, params = watch(optax.sgd(0.5), steps=100), {"w": np.float32([8])}
    state, updates, update = optimizer.init(params), [], jax.jit(optimizer.update)
    for _ in range(2):
        for step in range(70):
            change, state = update({"w": np.float32([step])}, state)
            params = optax.apply_updates(params, change)
        updates.append({"optimizer": state, "params": params})
    reports(None, *updates, monitor=MONITOR)
    optimiser, moved = replayed[1].optimiser, replayed[1].params["after"] - replayed[1].params["before"]
    assert optimiser["grad"][:, 0].tolist() == optimiser["grad_norm"].tolist() == list(range(64))
    assert optimiser["update_sum"][0] == moved[0] == -0.5 * sum(range(70))


def test_checks_that_lack_signals_say_which():
    (record,) = run([steps(0)])
    assert CheckState("kl_spike", "not run", "minibatch.log_ratio") in record.checks


@pytest.mark.parametrize("every", [1, 5])
def test_a_bug_fires_once_whatever_the_interval(every):
    monitor = MONITOR if every == 1 else Monitor([MetricsCallback("health", report_every=every)])
    records = run((steps(seed, "ends ignored") for seed in range(40)), monitor)
    assert fired(records) == [(1, "advantage_mismatch")]


def test_a_restored_carry_knows_what_has_fired():
    rollouts = [Rollout(**steps(seed, "ends ignored")) for seed in range(2)]
    fresh = MONITOR.init(rollout=rollouts[0])
    state, packet = MONITOR.drain(MONITOR.observe(fresh, rollout=rollouts[0]))
    assert fired(MONITOR.decode(packet)) == [(1, "advantage_mismatch")]
    saved, later = serialization.to_bytes(state.carry), Monitor([MetricsCallback("health")])
    fresh = later.init(rollout=rollouts[0])
    state = later.observe(
        fresh.replace(carry=serialization.from_bytes(fresh.carry, saved)), rollout=rollouts[1]
    )
    records = later.decode(later.drain(state)[1])
    assert (fired(records), states(records)["advantages"][0]) == ([], "departs")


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
