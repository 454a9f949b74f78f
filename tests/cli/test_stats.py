import json

import pytest

from rollscope.cli import main
from rollscope.datasets import aggregate_metrics
from tests.datasets.files import EXAMPLE_TASKS, write
from tests.readback import read_tensorboard, read_wandb


@pytest.mark.parametrize("median", [False, True])
def test_json_is_the_published_layout(median, capsys):
    assert main(["stats", EXAMPLE_TASKS, "--json", *["--median"] * median]) == 0
    assert json.loads(capsys.readouterr().out) == aggregate_metrics(EXAMPLE_TASKS, median=median)


def test_bad_lines_are_shown_or_fail(tmp_path, capsys):
    path = write(tmp_path / "t", [{"x": 1}, "oops", {"x": 2}])
    assert main(["stats", path]) == 0
    printed = capsys.readouterr()
    assert printed.out.splitlines()[-1].split() == ["x", "2", "1.5", "0.707", "1", "2"]
    assert "t:2" in printed.err
    assert main(["stats", path, "--strict"]) == 2


def test_a_mistyped_option_is_not_taken_for_a_file(capsys):
    assert main(["stats", EXAMPLE_TASKS, "--jsn"]) == 2
    assert "Unknown option --jsn" in capsys.readouterr().err


def test_logdir(tmp_path):
    assert main(["stats", EXAMPLE_TASKS, "--logdir", str(tmp_path)]) == 0
    for run in read_tensorboard(tmp_path / "tensorboard"), read_wandb(tmp_path):
        assert (run.values("stats/examples"), run.values("stats/num_tools/mean")) == ([18], [1])
        assert "level" in [row[0] for row in run.tables["stats/columns"][0][1].rows]
