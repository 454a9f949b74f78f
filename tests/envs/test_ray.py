import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from rollscope.core.callback import Callback
from rollscope.core.errors import InputError
from rollscope.envs import make
from tests.envs.adapters import assert_life_cycle, play, run_example, series, total, train

ray = pytest.importorskip("ray")
gym = pytest.importorskip("gymnasium")

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import this file


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    os.environ.pop("RAY_ADDRESS", None)  # the first test starts a local one
    yield
    ray.shutdown()


class Stairs(gym.Env):
    """Pays 1 to 7, so that an episode that was cut or joined to another cannot return 28.

    The first env to find a file named `die`, `hang` or `raise` in its folder does that in mid-episode.
    """

    action_space, observation_space = gym.spaces.Discrete(2), gym.spaces.Box(0, 7, (1,))
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, folder):
        self.folder = Path(folder)

    def reset(self, *, seed=None, options=None):
        self.stair = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.stair += 1
        if self.stair == 4:
            self.misbehave()
        if self.stair == 7:
            note(self.folder, 28)
        return np.array([self.stair], np.float32), self.stair, self.stair == 7, False, {}

    def misbehave(self):
        if (self.folder / "always_raise").exists() or self.claims("raise"):
            raise ZeroDivisionError("the simulator broke")
        if self.claims("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.claims("hang"):
            time.sleep(600)

    def claims(self, fault):
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / fault).rename(self.folder / "claimed")

    def render(self):
        return np.full((120, 120, 3), 30 * self.stair, np.uint8)


class Noting(gym.wrappers.RecordEpisodeStatistics):
    def __init__(self, folder):
        super().__init__(gym.make("CartPole-v1"))
        self.folder = Path(folder)

    def step(self, action):
        *rest, info = super().step(action)
        if "episode" in info:
            note(self.folder, info["episode"]["r"])
        return *rest, info


def note(folder, episode_return):
    with (folder / f"{os.getpid()}.returns").open("a") as file:
        print(episode_return, file=file)


def noted(folder):
    """The returns that each process has seen."""
    return [[float(line) for line in file.read_text().split()] for file in folder.glob("*.returns")]


class StopWhenReplaced(Callback):
    def on_report(self, record, reporter):
        if record.scalars["workers/episodes_lost"] and record.scalars["episode/count"] > 6:
            reporter.stop("both workers finish episodes again")


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_returns_agree_with_gymnasiums_count(tmp_path, autoreset):
    env = make("ray:counted", env=Noting, folder=tmp_path, workers=3, autoreset=autoreset)
    records = train(env, 12)
    by_worker = noted(tmp_path)
    assert len(by_worker) == 3
    assert series(records, "episode/total")[-1] == sum(map(len, by_worker))
    assert total(records, "return") == pytest.approx(sum(map(sum, by_worker)))
    assert set(series(records, "workers/up")) == {3}
    assert not series(records, "workers/steps_lost").any()


def test_a_cluster_that_it_starts_stays_on_loopback():
    make("ray:CartPole-v1").vectorized(2, 0).close()
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    started = ray._private.worker._global_node.all_processes
    assert "raylet" in started
    assert "dashboard" not in started


def test_a_killed_worker_is_counted_and_the_remaining_episodes_arrive(tmp_path, caplog):
    (tmp_path / "die").touch()
    records = train(make("ray:stairs", env=Stairs, folder=tmp_path, restarts=0), 7, level="episodes,losses")
    assert series(records, "episode/total")[-1] == 2 * (7 * 16 // 7) == sum(map(len, noted(tmp_path)))
    assert set(series(records, "episode/return/min")) == set(series(records, "episode/return/max")) == {28}
    assert {key: value for key, value in records[-1].scalars.items() if key.startswith("workers/")} == {
        "workers/up": 1,
        "workers/died": 1,
        "workers/timed_out": 0,
        "workers/episodes_lost": 2,
        "workers/steps_lost": 2 * (7 * 16 - 3),
    }
    assert all(np.isfinite(list(record.scalars.values())).all() for record in records)
    assert "lost 2 open episodes, and is not replaced" in caplog.text


@pytest.mark.parametrize(
    ("fault", "counted_as", "autoreset"), [("die", "died", "next_step"), ("hang", "timed_out", "same_step")]
)
def test_a_replacement_does_not_inherit_the_open_episodes(tmp_path, fault, counted_as, autoreset):
    (tmp_path / fault).touch()
    env = make("ray:stairs", env=Stairs, folder=tmp_path, timeout=5, autoreset=autoreset)
    records = train(env, 5000, StopWhenReplaced())
    last = records[-1].scalars
    assert (last["workers/up"], last[f"workers/{counted_as}"], last["workers/episodes_lost"]) == (2, 1, 2)
    assert len(noted(tmp_path)) == 2  # the survivor and the replacement
    assert last["episode/total"] == sum(map(len, noted(tmp_path)))
    assert set(series(records, "episode/return/min")) == set(series(records, "episode/return/max")) == {28}
    assert set(series(records, "episode/length/max")) == {7}


def test_steps_wait_while_no_worker_is_up(tmp_path, caplog):
    (tmp_path / "raise").touch()
    _, steps = play(
        make("ray:stairs", env=Stairs, folder=tmp_path, workers=1), lambda *_: jnp.zeros(3, int), 6
    )
    assert steps.valid[:, 0].tolist() == (~steps.abandoned[:, 0]).tolist() == [1, 1, 1, 0, 1, 1]
    assert steps.obs[:, 0, 0].tolist() == [1, 2, 3, 0, 1, 2]
    assert "the simulator broke" in caplog.text


def test_an_env_that_always_fails_ends_the_run_with_its_error(tmp_path):
    (tmp_path / "always_raise").touch()
    with pytest.raises(RuntimeError, match=r"(?s)^No env worker is left.*the simulator broke"):
        train(make("ray:stairs", env=Stairs, folder=tmp_path, restarts=1), 10**6)


def test_workers_that_cannot_be_placed_time_out():
    env = make("ray:CartPole-v1", start_timeout=1, restarts=0, actor_options={"resources": {"absent": 1}})
    with pytest.raises(RuntimeError, match="did not start within 1 s"):
        play(env, lambda *_: jnp.zeros(3, int), 1)


def test_evaluation_video_and_resume_leave_no_actor_behind(tmp_path):
    records = assert_life_cycle(make("ray:stairs", env=Stairs, folder=tmp_path), tmp_path / "checkpoints")
    assert (
        set(series(records, "episode/return/max")) == set(series(records, "eval/episode/return/min")) == {28}
    )
    workers = {int(file.stem) for file in tmp_path.glob("*.returns")} - {os.getpid()}
    deadline = time.monotonic() + 30
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(workers) == 6
    assert not any(map(is_running, workers))


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("CartPole", {}, "Did you mean CartPole-v1"),
        ("CartPole-v1", {"workers": 0}, "`workers` must be a whole number"),
        ("CartPole-v1", {"timeout": "soon"}, "`timeout` must be a number of seconds"),
        ("CartPole-v1", {"actor_options": {"colour": 3}}, "colour"),
    ],
)
def test_bad_input_is_named(task, options, message):
    with pytest.raises(InputError, match=message):
        make(f"ray:{task}", **options)


def test_the_example(tmp_path):
    assert 9 < run_example("ray_cartpole.py", tmp_path, 2048) <= 500
