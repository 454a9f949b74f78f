import jax.numpy as jnp
import numpy as np
import pytest

from rollscope.core.errors import InputError
from rollscope.envs import make
from tests.envs.adapters import (
    assert_draws,
    assert_life_cycle,
    assert_same_episodes,
    needs_opengl,
    play,
    run_example,
    series,
    train,
)

envs = pytest.importorskip("brax.envs")


class ShowingItsCount(envs.Wrapper):
    def reset(self, rng):
        return self.shown(self.env.reset(rng))

    def step(self, state, action):
        return self.shown(self.env.step(state.replace(metrics={}), action))

    def shown(self, state):
        counted = state.info["episode_metrics"]
        return state.replace(metrics={"its_return": counted["sum_reward"], "its_length": counted["length"]})


def test_returns_agree_with_braxs_count_when_actions_repeat():
    limits = {"episode_length": 10, "action_repeat": 2}
    counter = envs.create("inverted_pendulum", backend="positional", auto_reset=False, **limits)
    counted = train(make("brax:counted", env=ShowingItsCount(counter)), 4, episode_metrics={"*": "last"})
    plain = train(make("brax:inverted_pendulum", backend="positional", **limits), 4)
    assert_same_episodes(plain, "return", "its_return", counted)
    assert 2 * series(plain, "episode/length/mean") == pytest.approx(
        series(counted, "episode/its_length/mean")
    )
    truncated = series(plain, "episode/truncated_rate")
    assert truncated == pytest.approx(series(counted, "episode/truncated_rate"))
    assert 0 < truncated.mean() < 1


def test_each_episode_starts_anew_and_the_final_observation_is_kept():
    env = make("brax:inverted_pendulum", backend="spring", episode_length=2)
    first, steps = play(env, lambda key, obs: jnp.full((3, 1), 0.2), 4)
    assert steps.truncated[:, 0].tolist() == [False, True, False, True]
    assert len(np.unique([first[:, 0], steps.obs[1, :, 0], steps.obs[3, :, 0]])) == 9
    assert steps.final_obs[1, :, 2].min() > 0.1 > abs(steps.obs[1]).max()


def test_evaluation_and_resume_with_a_dict_of_observations(tmp_path):
    env = make("brax:fast", obs_mode="dict_state", asymmetric_obs=True, episode_length=8)
    records = assert_life_cycle(env, tmp_path, video=False)
    assert set(series(records, "episode/length/mean")) == {8}


@needs_opengl
@pytest.mark.parametrize("name", ["brax:inverted_pendulum", "gymnasium:InvertedPendulum-v5"])
def test_mujoco_draws(name):
    assert_draws(make(name))


def test_filming_without_a_display_says_what_to_set(monkeypatch):
    for variable in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(variable, raising=False)
    env = make("brax:inverted_pendulum")
    monkeypatch.setattr("sys.platform", "linux")
    with pytest.raises(InputError, match="MUJOCO_GL=egl"):
        _ = env.can_render


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("half_cheetah", {}, "Did you mean halfcheetah"),
        ("reacher", {"backend": "jelly"}, "backend='jelly'"),
        ("fast", {"action_repeat": 0}, "`action_repeat` must be a whole number"),
        ("own", {"env": envs.create("fast")}, "leave out its AutoResetWrapper"),
        ("own", {"env": "ant"}, "needs `reset`"),
    ],
)
def test_bad_input_is_named(task, options, message):
    with pytest.raises(InputError, match=message):
        make(f"brax:{task}", **options)


def test_the_example(tmp_path):
    assert 1 < run_example("brax_pendulum.py", tmp_path, 2048) <= 200
