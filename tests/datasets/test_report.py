import math

import numpy as np
import pytest

from rollscope.core.records import Record
from rollscope.datasets import log_profile
from rollscope.datasets.profile.report import TaskSummary, report_tasks
from rollscope.loggers import TensorBoardLogger, WandbLogger
from tests.datasets.files import rollout, rollouts_with, task
from tests.readback import read_tensorboard, read_wandb


def test_summaries_from_training_get_the_same_report_as_files(profile_of):
    profile = profile_of(rollouts_with({3: [0, 4], 7: [5, 5], 9: [None]}), pass_threshold=3)
    summaries = [
        TaskSummary(np.int32(3), np.int32(2), np.float32(2), 2, 0, 4, np.int32(1)),
        TaskSummary(7, 2, 5, 0, 5, 5, 2),
        TaskSummary(9, 0, math.nan, math.nan, math.inf, -math.inf, 0),
    ]
    report = report_tasks(summaries, prefix="levels", pass_threshold=3)
    assert report.items() <= profile.report(prefix="levels").items()
    assert report["levels/per_task"].rows == (
        (3, "mixed", 2, 2, 2, 0, 4, 0.5),
        (7, "always_passes", 2, 5, 0, 5, 5, 1),
        (9, "too_few", 0, None, None, None, None, None),
    )
    assert {type(cell) for cell in report["levels/per_task"].rows[0]} == {int, str, float}
    assert (report["levels/reward/mean"], report["levels/pass_rate/mean"]) == (3.5, 0.75)
    assert report_tasks([]) == {"profile/tasks": 0}


def test_a_capped_table_spans_the_range_and_says_so():
    report = report_tasks([TaskSummary(n, 2, -n, 0, -n, -n) for n in range(1001)], max_rows=3)
    assert [row[0] for row in report["profile/per_task"].rows] == [1000, 500, 0]
    assert report["profile/per_task"].note.startswith("3 of 1,001 tasks")
    assert sum(report["profile/task_reward"].counts) == 1001


def test_transcripts_leave_the_machine_only_on_request(profile_of):
    profile = profile_of([task("private", reward=1), task("private too", reward=0)])
    assert "private" not in repr(profile.report())
    media = Record(0).add(profile.report(transcripts=5)).media
    assert [text.splitlines()[-1] for text in media.values()] == ["private too", "private"]


def test_the_profile_reads_back_from_both_trackers(profile_of, tmp_path):
    name = "<img src=x> | __a__"
    rows = [
        rollout(name, 1, **task("<script>1</script>")),
        rollout(name, 0),
        *rollouts_with({5: [1, 1], 6: [1]}),
    ]
    profile = profile_of(rows, k=(2,))
    loggers = [TensorBoardLogger(tmp_path / "tb"), WandbLogger(project="test", dir=tmp_path)]
    log_profile(profile, loggers, step=7, max_rows=2, transcripts=1)
    board, wandb = read_tensorboard(tmp_path / "tb"), read_wandb(tmp_path)
    for run in board, wandb:
        assert run.scalars["profile/verdict/mixed"] == [(7, pytest.approx(1 / 3))]
        assert (run.values("profile/pass@2"), run.values("profile/pass^2")) == ([1], [0.5])
        assert sum(run.histograms["profile/task_pass_rate"][0][1].counts) == 3
        assert sum(run.histograms["profile/rollout_reward"][0][1].counts) == 5
        ((_, table),) = run.tables["profile/per_task"]
        assert [(*row[:2], float(row[3])) for row in table.rows] == [
            (name, "mixed", 0.5),
            ("6", "too_few", 1),
        ]
        assert "<script>1</script>" in run.texts["profile/transcript/0"][0][1]
        assert "2 of 3 tasks" in repr(run)
    assert not board.html_tags & {"img", "script"}
