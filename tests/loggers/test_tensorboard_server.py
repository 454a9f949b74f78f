"""A resumed run as the real server shows it. Its two loaders disagree about what a resume voids."""

import json
import re
import subprocess
import sys
import time
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

import pytest

from rollscope.core.host.delivery import Delivery
from rollscope.core.records import Record
from rollscope.loggers import RunInfo, TensorBoardLogger


@pytest.mark.slow
@pytest.mark.parametrize("load_fast", ["true", "false"])
def test_a_resume_does_not_double_back_and_shows_the_new_settings(tmp_path, load_fast):
    for resume_step, steps, value in [(None, range(1, 6), 0.0), (3, range(4, 7), 1.0)]:
        with Delivery(
            [TensorBoardLogger(tmp_path)], RunInfo({"lr": value}, resume_step=resume_step)
        ) as delivery:
            for step in steps:
                delivery.send(Record(step, {"x": value, "critic/bias": 0.0, "episode/return/mean": 1.0}))
    command = [
        sys.executable,
        "-m",
        "tensorboard.main",
        f"--logdir={tmp_path}",
        "--host=127.0.0.1",
        "--port=0",
    ]
    with subprocess.Popen(
        [*command, f"--load_fast={load_fast}"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(match[0] for line in server.stderr if (match := re.search(r"http://127\S+/", line)))

            def get(path):
                with build_opener(ProxyHandler({})).open(f"{url}data/plugin/{path}", timeout=30) as reply:
                    return json.load(reply)

            points, deadline = [], time.monotonic() + 30
            while len(points) < 6 and time.monotonic() < deadline:
                time.sleep(0.2)
                points = get("scalars/scalars?run=.&tag=x") if get("scalars/tags") else []
            experiment = get("hparams/experiment?request=%7B%7D")
            request = {"allowedStatuses": ["STATUS_UNKNOWN"], "startIndex": 0, "sliceSize": 9}
            (row,) = get(f"hparams/session_groups?request={quote(json.dumps(request))}")["sessionGroups"]
            tags = get("scalars/tags")["."]
        finally:
            server.terminate()
    assert [(step, value) for _, step, value in points] == [(1, 0), (2, 0), (3, 0), (4, 1), (5, 1), (6, 1)]
    assert [hparam["name"] for hparam in experiment["hparamInfos"]] == ["lr"]
    assert row["hparams"] == {"lr": 1}
    metrics = [metric["name"]["tag"] for metric in experiment["metricInfos"]]
    assert metrics == [
        "0 overview/0 final score",
        "0 overview/1 return",
        "critic/bias",
        "episode/return/mean",
        "x",
    ]
    assert "V is the critic" in tags["critic/bias"]["description"]
