"""An env of one's own, through `train`, `eval`, `diagnose` and `plot`."""

import re

import pytest
from PIL import Image
from scipy import stats

from rollscope.cli import main
from rollscope.cli.eval import _score

LOCK = """
import gymnasium as gym
import numpy as np


class Lock(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}
    action_space = observation_space = gym.spaces.MultiDiscrete([2, 3], start=[0, 5])

    def __init__(self, prize, render_mode=None):
        self.prize, self.render_mode = prize, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.shuffled(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = self.prize * (action == self.code).mean()
        return self.shuffled(), reward, False, False, {}

    def shuffled(self):
        self.code = self.np_random.integers([0, 5], [2, 8])
        return self.code

    def render(self):
        return np.full((16, 16, 3), 20 * self.code.sum(), np.uint8)
"""


@pytest.mark.slow
def test_a_gymnasium_env_with_several_choices_from_start_to_end(tmp_path, monkeypatch, capsys):
    (tmp_path / "own_lock.py").write_text(LOCK)
    monkeypatch.chdir(tmp_path)
    env = "--env own_lock:Lock --env-option prize=1e1 --env-option max_episode_steps=6"
    settings = "--num-envs 8 --total-steps 8e3 --gamma 0.5 --eval-every 4e3 --eval-at-start --logdir run"
    assert main(f"train {env} {settings}".split()) == 0
    capsys.readouterr()
    assert main(["eval", "run", "--best", "--episodes", "20", "--video", "films/lock.gif"]) == 0
    assert "20 episodes is 60, with a 95% interval from 60 to 60" in capsys.readouterr().out
    with Image.open("films/lock.gif") as film:
        assert film.size == (16, 16)
    assert main(["diagnose", "run"]) == main(["plot", "run", "--key", "eval/episode/return/mean"]) == 0
    assert "No alarm fired, and nothing was found" in capsys.readouterr().out
    assert (tmp_path / "curves.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_each_run_of_a_sweep_gets_a_score(tmp_path, capsys):
    settings = "--total-steps 2e4 --level none --sweep learning_rate=0,1e-3"
    assert main(["train", *settings.split(), "--logdir", str(tmp_path)]) == 0
    capsys.readouterr()
    assert main(["eval", str(tmp_path), "--sample", "--max-steps", "60"]) == 0
    idle, trained = capsys.readouterr().out.splitlines()
    assert idle.startswith("learning_rate=0.0, seed=0: ")
    assert "reached --max-steps" in trained
    assert float(re.search(r"is (.+?),", idle)[1]) < 30 < float(re.search(r"is (.+?),", trained)[1])


def test_the_interval_is_students():
    returns = [1.0, 2.0, 4.0, 9.0]
    scalars = {"count": 4, "return/mean": 4.0, "return/std": stats.tstd(returns, ddof=0)}
    scalars = {
        f"episode/{key}": value for key, value in {**scalars, "length/mean": 3, "length/max": 3}.items()
    }
    low, high = stats.ttest_1samp(returns, 0).confidence_interval()
    assert f"from {low:.6g} to {high:.6g}" in _score(scalars, 4, 100)
    assert _score(scalars, 5, 100).startswith("No score: 1 of 5")


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "has no config.yaml"), (["--episodes", "1"], "at least 2"), (["--video", "a.mp4"], "end in .gif")],
)
def test_bad_input_is_named(tmp_path, flags, message, capsys):
    assert main(["eval", str(tmp_path), *flags]) == 2
    assert message in capsys.readouterr().err
