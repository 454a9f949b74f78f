"""Other people's loops: wrapped rewards, flat agents, skipped steps, outputs of their own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from rollscope import (
    ALL,
    Callback,
    InputError,
    MetricsCallback,
    Minibatch,
    Monitor,
    Rollout,
    capture_activations,
)
from rollscope.diagnosis.findings.history import Histories
from rollscope.diagnosis.summary import diagnoses_of
from rollscope.integrations.scan import monitored_scan
from tests.helpers import one_env, reports, scalars

NAN = np.nan


class Transition(NamedTuple):
    done: jax.Array
    action: jax.Array
    reward: jax.Array
    info: dict


def test_the_envs_own_score_is_the_return_with_the_clipped_sum_beside_it():
    first, second = one_env([1], episode_return=[-7.0]), one_env([1], ends=[0], episode_return=[15.0])
    found = reports("episodes", first, second)[1].scalars
    assert [found[f"episode/{key}/mean"] for key in ("return", "reward_sum", "length")] == [15, 2, 2]


def test_a_lost_life_ends_no_episode_and_a_nan_reward_spoils_one():
    found = scalars("episodes", one_env([1, 1, 1, 1], ends=[1, 3], episode_return=[NAN, NAN, NAN, 30]))
    assert [found[f"episode/{key}"] for key in ("count", "return/mean", "length/mean")] == [1, 30, 4]
    found = scalars("episodes", one_env([NAN, 1, 1], ends=[0, 1, 2], episode_return=[NAN, 5, 9]))
    assert [found[f"episode/{key}"] for key in ("count", "faulty", "return/mean")] == [1, 1, 9]


def test_success_is_read_where_an_episode_ends():
    for given in ({"is_success": [NAN, 0, 0, 1]}, {"env_metrics": {"is_success": [0, 0, 0, 1]}}):
        assert scalars("episodes", one_env([0] * 4, ends=[3], **given))["episode/is_success/mean"] == 1
    assert not [
        key for key in scalars("episodes", one_env([0], ends=[0], is_success=[NAN])) if "success" in key
    ]


def test_a_recurrent_loops_late_done_gives_way_to_its_wrappers_flag():
    ended = np.array([[False], [True], [False], [False]])
    info = {"returned_episode": ended, "returned_episode_returns": 40.0 * ended, "coins": np.ones((4, 1))}
    rollout = Rollout.of(Transition(np.roll(ended, 1), np.zeros((4, 1), int), np.ones((4, 1)), info))
    found = scalars("episodes,env_metrics", rollout)
    assert (found["episode/return/mean"], found["episode/length/mean"]) == (40, 2)
    assert [key for key in found if key.startswith("env/")] == ["env/coins/mean", "env/coins/std"]


def test_time_limits_are_told_from_other_ends():
    ones, cut = np.ones((2, 1)), np.array([[0.0], [1.0]])
    rollout = Rollout.of({"rewards": ones, "dones": ones, "info": {"truncation": cut}})
    assert scalars("episodes", rollout)["episode/truncated_rate"] == 0.5


@pytest.mark.parametrize(
    ("transition", "options", "cause"),
    [
        ((1, 2), {}, "named tuple, dataclass or dict, not tuple"),
        ({"r": 1, "done": 1}, {}, "no `reward` among r, done"),
        ({"reward": 1, "over": 1}, {}, "no `done` among reward, over"),
        ({"reward": np.ones((2, 7)), "done": np.ones((2, 7))}, {"agents": 3}, r"agent × env.*\(2, 7\)"),
    ],
)
def test_a_transition_that_cannot_be_read_is_refused(transition, options, cause):
    with pytest.raises(InputError, match=cause):
        Rollout.of(transition, **options)


def flat_agents():
    """3 agents × 2 envs. Agent i earns 10^i a step in the first env, and twice that in the second."""
    reward = np.tile(np.outer([1.0, 10, 100], [1, 2]).ravel(), (4, 1))
    done = np.tile(np.array([[0, 0], [1, 0], [0, 0], [1, 1]], bool), (1, 3))
    return Transition(done, np.zeros((4, 6), int), reward, {})


def test_agents_that_are_flattened_into_the_env_axis_count_once_for_each_env():
    (record,) = reports("episodes", Rollout.of(flat_agents(), agents=["a", "b", "c"]))
    found = [
        record.scalars[f"episode/{key}"] for key in ("count", "return/min", "return/max", "return/b/max")
    ]
    assert (record.step, found) == (8, [3, 222, 888, 80])


def test_a_flat_score_of_unknown_order_is_not_guessed_at():
    score = np.tile(np.arange(6.0).reshape(2, 3), (4, 1, 1))
    flat = flat_agents()._replace(info={"returned_episode_returns": score.reshape(4, 6)})
    with pytest.warns(UserWarning, match="order of agents and envs is unknown"):
        assert Rollout.of(flat, agents=3).episode_return is None
    whole = flat._replace(info={"returned_episode_returns": score})
    for rollout in (Rollout.of(flat, agents=3, episode_return=score), Rollout.of(whole, agents=3)):
        found = scalars("episodes", rollout)
        assert [found[f"episode/return/{key}"] for key in ("min", "max", "agent_2/max")] == [3, 12, 5]


def test_a_mask_by_agent_leaves_alone_an_array_that_only_has_as_many_columns():
    values, valid = np.tile([1.0, 2, 9], (2, 2, 1)), np.tile([True, True, False], (2, 2, 1))
    obs = {"world": values, "own": values[..., None]}
    rollout = Rollout(
        values, np.ones((2, 2), bool), None, valid, obs, values, env_metrics={"position": values}
    )
    found = scalars("episodes,env_metrics,rollout_obs,rollout_stats", rollout)
    whole, by_agent = (
        ["env/position", "episode/position", "rollout_batch/obs/world"],
        ["obs/own", "action", "reward"],
    )
    assert [found[f"{key}/mean"] for key in whole] == [4, 4, 4]
    assert [found[f"rollout_batch/{key}/mean"] for key in by_agent] == [1.5, 1.5, 1.5]


@pytest.mark.heavy
@pytest.mark.parametrize("shape", [(), (4,)])
def test_a_minibatch_in_which_nothing_is_valid_does_not_count(shape):
    def step(valid, size):
        samples = np.full(4, size / 100)
        fields = {"log_ratio": samples, "clip_range": 0.01, "entropy": size, "metrics": {"q": samples * 100}}
        return {"minibatch": Minibatch({"td": size}, valid=np.full(shape, valid), **fields)}

    both, alone = (
        scalars("losses,actor_extra", steps)
        for steps in ([step(False, 0.0), step(True, 8.0)], step(True, 8.0))
    )
    assert (both["losses/td/mean"], both["minibatch/q/mean"]) == (8, 8)
    assert both == {key: value for key, value in alone.items() if key != "policy/first_ratio_error"}


def test_a_skipped_step_has_no_gradient_and_raises_no_alarm():
    def step(valid, size):
        return {"minibatch": Minibatch({"td": size}, valid=valid, grads={"w": np.float32([size])})}

    (record,) = reports("grad_norm,health", [step(False, NAN), step(True, 8.0)])
    assert (record.scalars, record.alarms) == ({"grad_norm/mean": 8, "grad_norm/std": 0}, [])


def test_a_scans_own_outputs_come_back_stacked():
    def update(count, _):
        return count + 1, {"rollout": one_env([1])}, {"count": count}

    count, _, packets, outputs = monitored_scan(
        monitor := Monitor([MetricsCallback("episodes")]), update, 0, length=3
    )
    assert (count, outputs["count"].tolist(), len(monitor.decode(packets))) == (3, [0, 1, 2], 3)


def test_a_misspelt_signal_is_an_error_and_one_that_nobody_reads_is_named():
    class Reader(Callback):
        needs = ("params_ema",)

    def scan(*callbacks, **more):
        monitor = Monitor([MetricsCallback("episodes"), *callbacks])
        monitored_scan(monitor, lambda *_: (0, {"rollout": one_env([1]), **more}), 0, length=1)

    with pytest.raises(InputError, match=r"'optimiser'. Did you mean 'optimizer'"):
        scan(optimiser=1.0)
    with pytest.warns(UserWarning, match="No callback reads the signal 'loss'.* third result"):
        scan(Reader(), params_ema=1.0, loss=1.0)


def notice_for(**signals):
    monitor = Monitor([MetricsCallback(ALL)])
    with pytest.warns(UserWarning, match="Not logged") as caught:
        jax.eval_shape(jax.vmap(lambda _: monitor.init(**signals)), jnp.ones(2))
    assert [warning.filename for warning in caught] == [__file__]
    return str(caught[0].message)


def test_the_notice_is_a_short_list_at_the_users_line():
    lines = notice_for(rollout=one_env([1])).splitlines()
    assert len(lines) == 6
    assert "  - params= would add to WEIGHTS, LAYERS" in lines
    assert "log_ratio" in lines[1]


def test_a_loop_that_is_not_ppo_is_not_asked_for_ppos_signals():
    signals = {"rollout": one_env([1], action=[0]), "minibatch": Minibatch({"td": 1.0}, metrics={"q": 1.0})}
    notice, (record,) = notice_for(**signals), reports("health", signals)
    wanted = notice + str([check.detail for check in record.checks if check.status == "not run"])
    (histories := Histories()).add(record)
    wanted += str(diagnoses_of(histories, {})[0].not_judged)
    assert "params" in notice
    assert "rollout.obs" in wanted
    assert not [
        word for word in ("log_", "value", "advantage", "entropy", "ACTOR", "CRITIC") if word in wanted
    ]


class ActorCritic(nn.Module):
    @nn.compact
    def __call__(self, obs):
        first = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Dense(5, name="first")(obs)))
        second = nn.tanh(nn.Sequential([nn.Dense(6, name="second")])(first))
        return nn.Dense(2)(second), nn.Dense(1)(second), {"first": first, "second": second}


@pytest.mark.heavy
def test_a_linen_modules_layers_are_captured():
    network, obs = ActorCritic(), jax.random.normal(jax.random.key(0), (7, 3))
    variables = network.init(jax.random.key(1), obs)
    expected = network.apply(variables, obs, mutable=True)[0][2]
    jitted = jax.jit(lambda: capture_activations(network, variables, obs))()
    for found in (jitted, capture_activations(network.bind(variables), obs)):
        assert (list(found.hidden), found.last) == (["first", "second"], ("second",))
        for name in expected:
            np.testing.assert_allclose(found.hidden[name], expected[name], atol=1e-6)
    with pytest.raises(InputError, match="needs its variables first"):
        capture_activations(network, obs)
    with pytest.raises(InputError, match="an nnx or linen module, not method"):
        capture_activations(network.apply, variables, obs)


def test_each_dimension_has_a_row_in_a_few_reports():
    rng = np.random.default_rng(0)
    obs, valid = rng.normal([1, 1000], [0.1, 50], (6, 4, 2)), rng.random((6, 4)) < 0.7
    obs[~valid] = NAN
    rollout = Rollout(
        np.ones((6, 4)), np.zeros((6, 4)), valid=valid, obs={"body": obs}, action=np.ones((6, 4))
    )
    records = reports("rollout_obs,rollout_stats", *[rollout] * 17)
    key = "rollout_batch/obs_by_dimension"
    assert {index: list(record.tables) for index, record in enumerate(records, 1) if record.tables} == {
        index: [key] for index in (1, 4, 16)
    }
    for column, (name, *found) in enumerate(records[0].tables[key].rows):
        values = obs[valid][:, column]
        assert name == f"body/{column}"
        assert found == pytest.approx([values.mean(), values.std(), values.min(), values.max(), 0], rel=1e-5)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("frame", "rows", "note"), [((4000,), 512, "first 512 of 4,000"), ((40, 40, 3), 3, "image")]
)
def test_the_table_of_large_observations_is_bounded(frame, rows, note):
    obs = np.broadcast_to(np.arange(frame[-1], dtype=np.float32), (20, 10, *frame))
    (table,) = reports("rollout_obs", Rollout(np.ones((20, 10)), np.zeros((20, 10)), obs=obs))[
        0
    ].tables.values()
    assert [row[1] for row in table.rows] == list(range(rows))
    assert note in table.note


@pytest.mark.heavy
def test_a_store_that_has_overflowed_stays_a_uniform_sample_across_chunks():
    monitor, state = Monitor([MetricsCallback("rollout_stats", percentiles=[20, 80], report_every=8)]), None

    @jax.jit
    def chunk(state, index):
        rollout = Rollout(jnp.full((128, 256), index), jnp.zeros((128, 256), bool))
        return monitored_scan(
            monitor, lambda *_: (0, {"rollout": rollout}), 0, length=1, state=state, final=False
        )

    for index in range(8):
        _, state, packets = chunk(state, float(index))
    (record,) = monitor.decode(packets)
    assert [record.scalars[f"rollout_batch/reward/p{level}"] for level in (20, 80)] == [1, 6]
