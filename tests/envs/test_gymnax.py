import jax
import jax.numpy as jnp
import pytest

from rollscope.core.errors import InputError
from rollscope.envs import make
from tests.envs.adapters import (
    assert_draws,
    assert_life_cycle,
    assert_same_episodes,
    play,
    run_example,
    series,
    train,
)

gymnax = pytest.importorskip("gymnax")
wrappers = pytest.importorskip("gymnax.wrappers")

OFFLINE_TASKS = [task for task in gymnax.registered_envs if "MNIST" not in task]  # that one downloads


def test_returns_agree_with_gymnaxs_count():
    counter = wrappers.LogWrapper(gymnax.make("CartPole-v1")[0])
    env = make("gymnax:counted", env=counter, max_steps_in_episode=20)
    counted = train(env, 8, level="episodes,env_metrics", episode_metrics={"*": "last"})
    plain = train(make("gymnax:CartPole-v1", max_steps_in_episode=20), 8)
    assert series(plain, "episode/total")[-1] > 20
    assert series(counted, "env/returned_episode_returns/mean")[-1] > 8  # no episode of CartPole is shorter
    for records in (counted, plain):
        assert_same_episodes(records, "return", "returned_episode_returns", counted)
        assert_same_episodes(records, "length", "returned_episode_lengths", counted)
        assert 0 < series(records, "episode/truncated_rate").mean() < 1


@pytest.mark.parametrize("wrapper", [lambda env: env, wrappers.FlattenObservationWrapper])
def test_a_time_limit_keeps_the_final_observation(wrapper):
    env = make("gymnax:short", env=wrapper(gymnax.make("CartPole-v1")[0]), max_steps_in_episode=5)
    _, steps = play(env, lambda key, obs: jnp.ones(3, int), 5)
    assert steps.truncated[:, 0].tolist() == [False] * 4 + [True]
    assert not steps.terminated.any()
    assert steps.final_obs[-1, :, 1].min() > 0.8  # pushed one way for five steps
    assert abs(steps.obs[-1]).max() <= 0.05


@pytest.mark.parametrize("task", OFFLINE_TASKS)
def test_every_task_fits_a_scan(task):
    env = make(f"gymnax:{task}")
    envs, key = env.vectorized(2, 0), jax.random.key(0)
    space = env.action_space
    action = jnp.zeros((2, *space.shape)) if hasattr(space, "shape") else jnp.zeros(2, int)
    state, obs = jax.eval_shape(envs.reset, key)
    next_state, outcome = jax.eval_shape(envs.step, key, state, action)
    assert (next_state, outcome.obs, outcome.reward.shape) == (state, obs, (2,))


@pytest.mark.parametrize("task", ["Pendulum-v1", "Breakout-MinAtar", "Catch-bsuite", "FourRooms-misc"])
def test_each_way_of_drawing(task):
    assert_draws(make(f"gymnax:{task}"))


def test_options_reach_the_constructor_and_states_are_one_hot():
    obs, _ = play(make("gymnax:FrozenLake-misc", map_name="8x8"), lambda key, obs: jnp.zeros(3, int), 1)
    assert obs[0].tolist() == [True] + [False] * 63


def test_evaluation_video_and_resume(tmp_path):
    records = assert_life_cycle(make("gymnax:Catch-bsuite"), tmp_path)
    assert set(series(records, "episode/length/mean")) == {9}


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("Breakout", {}, "Did you mean Breakout-MinAtar"),
        ("CartPole-v1", {"colour": 3}, "colour=3"),
        ("own", {"env": gymnax.make("CartPole-v1")[0], "colour": 3}, "colour cannot be applied"),
        ("own", {"env": "CartPole-v1"}, "needs `reset`"),
    ],
)
def test_bad_input_is_named(task, options, message):
    with pytest.raises(InputError, match=message):
        make(f"gymnax:{task}", **options)


def test_the_example(tmp_path):
    assert run_example("gymnax_breakout.py", tmp_path, 4096) > 0


def test_a_log_wrappers_score_is_the_return_when_an_outer_wrapper_scales_rewards():
    class Scaled(wrappers.purerl.GymnaxWrapper):
        def step(self, *arguments):
            obs, state, reward, *rest = self._env.step(*arguments)
            return obs, state, reward / 10, *rest

    env = Scaled(wrappers.LogWrapper(gymnax.make("CartPole-v1")[0]))
    records = train(make("gymnax:scaled", env=env, max_steps_in_episode=20), 4)
    lengths = series(records, "episode/length/mean")
    assert series(records, "episode/return/mean") == pytest.approx(lengths)
    assert series(records, "episode/reward_sum/mean") == pytest.approx(lengths / 10)
