import sys
import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from rollscope import MetricsCallback, Trainer
from rollscope.callbacks import CheckpointCallback, EvalCallback
from rollscope.core.errors import InputError
from rollscope.envs import Discrete, make
from tests.envs.adapters import assert_life_cycle, play, run_example, series, total, train
from tests.helpers import tiny_config

gym = pytest.importorskip("gymnasium")
spaces = gym.spaces

MODES = ["same_step", "next_step"]


class Countdown(gym.Env):
    """Observes its clock, pays the action, and is cut short after three steps."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, action_space=None, observation_space=None, render_mode=None, breaks_at=None):
        self.action_space = action_space or spaces.Discrete(2, start=5)
        self.observation_space = observation_space or spaces.Dict(
            clock=spaces.Box(0, 9, (1,)), parts=spaces.Tuple([spaces.Discrete(4, start=1)])
        )
        self.render_mode, self.breaks_at = render_mode, breaks_at

    def reset(self, *, seed=None, options=None):
        self.clock = 0
        return self.observed(), {"speed": -100.0}

    def step(self, action):
        self.clock += 1
        if self.clock == self.breaks_at:
            raise ZeroDivisionError("the simulator broke")
        info = {"speed": 10.0 * self.clock, "cost": {"fuel": 2}, "note": "text", "pose": np.zeros(3)}
        if self.clock == 3:
            info["success"] = True
        return self.observed(), float(action), False, self.clock == 3, info

    def observed(self):
        return {"clock": np.array([self.clock], np.float32), "parts": (self.clock + 1,)}

    def render(self):
        return np.full((120, 120, 3), 60 * self.clock, np.uint8)


def always(action):
    return lambda key, obs: jnp.full(3, action)


@pytest.mark.heavy
@pytest.mark.parametrize("autoreset", MODES)
def test_returns_agree_with_gymnasiums_count(autoreset):
    counters = []

    def counted():
        env = gym.make("CartPole-v1", max_episode_steps=20)
        counters.append(gym.wrappers.RecordEpisodeStatistics(env))
        return counters[-1]

    records = train(make("gymnasium:counted", env=counted, autoreset=autoreset, metrics=[]), 10)
    returns = [value for counter in counters for value in counter.return_queue]
    assert len(set(returns)) > 5
    assert series(records, "episode/total")[-1] == len(returns)
    assert total(records, "return") == pytest.approx(sum(returns))
    assert total(records, "length") == pytest.approx(sum(sum(one.length_queue) for one in counters))
    assert series(records, "episode/return/min").min() == min(returns)
    assert 0 < series(records, "episode/truncated_rate").mean() < 1


@pytest.mark.parametrize(
    ("autoreset", "seen_next", "valid"),
    [("same_step", [1, 2, 0, 1, 2], None), ("next_step", [1, 2, 3, 0, 1], [True, True, True, False, True])],
)
def test_an_end_keeps_its_final_observation_and_info(autoreset, seen_next, valid):
    _, steps = play(make("gymnasium:countdown", env=Countdown, autoreset=autoreset), always(1), 5)
    assert steps.obs["clock"][:, 0, 0].tolist() == seen_next
    assert steps.final_obs["clock"][:3, 0, 0].tolist() == [1, 2, 3]
    assert steps.final_obs["parts"][0][2, 0].tolist() == [False, False, False, True]
    assert steps.truncated[:, 0].tolist() == steps.ended[:, 0].tolist() == [False, False, True, False, False]
    assert (steps.valid if valid is None else steps.valid[:, 0].tolist()) == valid
    assert steps.reward[0].tolist() == [6, 6, 6]
    np.testing.assert_equal(
        {name: np.asarray(values[:3, 0]) for name, values in steps.metrics.items()},
        {"speed": [10, 20, 30], "cost/fuel": [2, 2, 2], "success": [np.nan, np.nan, 1]},
    )


def test_processes_give_what_a_loop_gives():
    loop, processes = (
        play(make("gymnasium:CartPole-v1", vector=vector), always(1), 30)[1] for vector in ("sync", "async")
    )
    assert loop.ended.any()
    np.testing.assert_array_equal(loop.final_obs, processes.final_obs)


def test_a_vector_env_of_ones_own_is_read_in_its_own_mode():
    env = make("gymnasium:native", vector=partial(gym.make_vec, "CartPole-v1"))
    _, steps = play(env, always(1), 30)
    assert steps.ended.any()
    np.testing.assert_array_equal(steps.valid[1:], ~steps.ended[:-1])


def test_neighbouring_seeds_share_no_env_and_one_seed_repeats():
    env = make("gymnasium:CartPole-v1")
    first, again, other = (env.vectorized(3, seed).reset_on_host()[:, 0].tolist() for seed in (0, 0, 1))
    assert first == again
    assert len({*first, *other}) == 6


@pytest.mark.heavy
def test_evaluation_video_and_resume(tmp_path):
    env = make("gymnasium:countdown", env=Countdown, autoreset="next_step", render_mode="rgb_array")
    records = assert_life_cycle(env, tmp_path)
    assert (
        set(series(records, "episode/length/max")) == set(series(records, "eval/episode/length/mean")) == {3}
    )
    assert set(series(records, "episode/speed/mean")) == {20}


def test_an_envs_error_keeps_its_type():
    with pytest.raises(ZeroDivisionError, match="the simulator broke"):
        play(make("gymnasium:countdown", env=Countdown, breaks_at=2, metrics=[]), always(0), 4)


def test_a_task_by_name():
    env = make("gymnasium:FrozenLake-v1", map_name="8x8")
    assert (env.name, env.action_space) == ("gymnasium:FrozenLake-v1", Discrete(4))
    assert env.vectorized(2, 0).reset_on_host().shape == (2, 64)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("cartpole", {}, "Did you mean CartPole-v1"),
        ("nowhere:Task-v0", {}, "No module named 'nowhere'"),
        ("CartPole-v1", {"colour": 3}, "colour=3"),
        ("CartPole-v1", {"autoreset": "never"}, "'same_step' or 'next_step', not 'never'"),
        ("CartPole-v1", {"vector": "threads"}, "'sync' or 'async', not 'threads'"),
        ("own", {"env": Countdown()}, "a function that makes one"),
        ("own", {"env": Countdown, "vector": print}, "no use for env"),
        ("own", {"env": Countdown, "action_space": spaces.MultiBinary(2)}, "MultiBinary action"),
        ("own", {"env": Countdown, "action_space": spaces.Box(0, 5, (2,), int)}, "Box of int64 action"),
        ("own", {"env": Countdown, "observation_space": spaces.Dict(say=spaces.Text(5))}, "observes a Text"),
        (
            "own",
            {"vector": lambda n: gym.vector.SyncVectorEnv([Countdown], autoreset_mode="Disabled")},
            "disabled",
        ),
    ],
)
def test_bad_input_is_named(task, options, message):
    with pytest.raises(InputError, match=message):
        make(f"gymnasium:{task}", **options)


def test_a_function_that_makes_no_frames_is_told_how_to():
    with pytest.raises(InputError, match="render_mode='rgb_array'"):
        _ = make("gymnasium:countdown", env=Countdown).can_render


def test_a_missing_library_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    monkeypatch.delitem(sys.modules, "rollscope.envs.gymnasium", raising=False)
    with pytest.raises(ImportError, match=r'pip install "\.\[gymnasium\]"'):
        make("gymnasium:CartPole-v1")


@pytest.mark.slow
def test_the_example(tmp_path):
    assert 9 < run_example("gymnasium_cartpole.py", tmp_path, 1024) <= 500


class Scores(gym.Env):
    """Pays 5 and 10 and then nothing, and says that it succeeded only on its fourth and last step."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self, success=True):
        self.success = success

    def reset(self, *, seed=None, options=None):
        self.clock = 0
        return np.float32([0]), {}

    def step(self, action):
        self.clock += 1
        info = {"is_success": self.success} if self.clock == 4 else {}
        return np.float32([self.clock]), {1: 5.0, 2: 10.0}.get(self.clock, 0.0), self.clock == 4, False, info


def clipped_scores():
    return gym.wrappers.ClipReward(gym.wrappers.RecordEpisodeStatistics(Scores()), -1, 1)


def means(records, *keys):
    return [set(series(records, f"{key}/mean")) for key in keys]


@pytest.mark.heavy
@pytest.mark.parametrize("autoreset", MODES)
def test_the_score_inside_a_clipping_wrapper_is_the_return(autoreset):
    records = train(make("gymnasium:scores", env=clipped_scores, autoreset=autoreset), 2, EvalCallback(64, 2))
    keys = ["episode/return", "episode/reward_sum", "episode/length", "episode/is_success"]
    assert means(records, *keys) == means(records, *(f"eval/{key}" for key in keys)) == [{15}, {2}, {4}, {1}]


@pytest.mark.heavy
@pytest.mark.parametrize("mode", [gym.vector.AutoresetMode.SAME_STEP, gym.vector.AutoresetMode.NEXT_STEP])
def test_a_vector_wrappers_score_and_numpys_booleans_are_read(mode):
    def vector(count):
        envs = gym.vector.SyncVectorEnv([partial(Scores, np.True_)] * count, autoreset_mode=mode)
        return gym.wrappers.vector.ClipReward(gym.wrappers.vector.RecordEpisodeStatistics(envs), -1, 1)

    records = train(make("gymnasium:scores", vector=vector), 2)
    assert means(records, "episode/return", "episode/reward_sum", "episode/is_success") == [{15}, {2}, {1}]

    envs = make("gymnasium:scores", vector=vector, metrics=("episode/r", "episode/l")).vectorized(1, 0)
    envs.reset_on_host()
    ends = [outcome.metrics for _ in range(15) if (outcome := envs.step_on_host(np.zeros(1, int))).ended]
    assert [(end["episode/r"].item(), end["episode/l"].item()) for end in ends] == [(15, 4)] * 3


@pytest.mark.heavy
def test_an_evaluation_that_is_cut_before_the_score_says_so():
    with pytest.warns(UserWarning, match="has no score for an evaluation episode"):
        records = train(make("gymnasium:scores", env=clipped_scores), 1, EvalCallback(64, 2, max_steps=3))
    assert means(records, "eval/episode/return") == [{2}]


class Sparse(Scores):
    """Gives `score` on the last step, `bumped` once in every other episode, and `rare` in the third."""

    episodes = 0
    seeds = []  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        self.seeds += [seed] if seed else []
        return super().reset()

    def step(self, action):
        *outcome, _ = super().step(action)
        info = {4: {"score": 7}, 2: {"bumped": True} if self.episodes % 2 else {}}.get(self.clock, {})
        return *outcome, info | ({"rare": 1} if self.episodes == 3 else {})


@pytest.mark.heavy
@pytest.mark.parametrize(("autoreset", "metrics"), [("same_step", None), ("next_step", ["score", "bumped"])])
def test_a_value_that_some_steps_lack_is_that_value(autoreset, metrics):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        records = train(
            make("gymnasium:sparse", env=Sparse, autoreset=autoreset, metrics=metrics),
            2,
            level="episodes,env_metrics",
        )
    assert means(records, "episode/score", "env/score") == [{7}, {7}]
    assert total(records, "bumped") / series(records, "episode/total")[-1] == pytest.approx(0.5, abs=0.1)
    assert set(series(records, "episode/bumped/max")) == {1}
    assert sum("info has 'rare'" in str(each.message) for each in shown) == (metrics is None)


@pytest.mark.heavy
def test_a_resumed_run_has_new_starts_and_may_have_more_metrics(tmp_path):
    def fit(updates, metrics):
        callbacks = MetricsCallback("episodes", episode_window=4), CheckpointCallback(tmp_path)
        env, config = make("gymnasium:sparse", env=Sparse, metrics=metrics), tiny_config(updates, num_envs=2)
        return Trainer(env, config, loggers=[], callbacks=callbacks).fit(resume=tmp_path).scalars

    Sparse.seeds.clear()
    fit(1, [])
    scalars = fit(2, ["score"])
    assert (scalars["episode/total"], scalars["episode/score/mean"]) == (16, 7)
    assert len(Sparse.seeds) == len(set(Sparse.seeds)) == 4
