"""What a newcomer sees first in each tracker, and what it says of the run's settings and end."""

import io
import re
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf
from PIL import Image, ImageDraw, ImageSequence

from rollscope import InputError, MetricsCallback, Monitor, Reporter
from rollscope.callbacks import AlarmError, CheckpointCallback, HealthConfig
from rollscope.cli import main
from rollscope.core.host.delivery import Delivery
from rollscope.core.records import Alarm, Record
from rollscope.core.settings import plain
from rollscope.loggers import ConsoleLogger, Logger, RunInfo, TensorBoardLogger, Video, WandbLogger
from tests.helpers import one_env
from tests.readback import read_tensorboard, read_wandb

RETURN = "episode/return/mean"


def log_a_sweep(*loggers):
    runs = [{"lr": lr, "seed": seed} for lr in (1, 2) for seed in range(3)]
    with Reporter(Monitor([]), loggers, config={"gamma": 0.5}, runs=runs) as reporter:
        for step, gain in [(80, 0), (100, 8)]:
            reporter.log([{"critic/bias": 1, RETURN: gain + score} for score in (1, 2, 6, 4, 5, 9)], step)


@pytest.fixture
def cards(monkeypatch):
    """The lines that are drawn on TensorBoard's cards."""
    lines, draw = [], ImageDraw.ImageDraw.text

    def text(pen, place, line, *arguments, **options):
        lines.append(line)
        draw(pen, place, line, *arguments, **options)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", text)
    return lines


def test_a_sweeps_page_opens_on_the_best_setting_with_the_score_that_plot_gives(tmp_path, cards, capsys):
    log_a_sweep(TensorBoardLogger(tmp_path), ConsoleLogger())
    root, summary = read_tensorboard(tmp_path / "ranking"), read_tensorboard(tmp_path / "lr=2/summary")
    assert min([*root.overview, *summary.overview, *summary.scalars]) == "0 overview/0 best setting"
    assert "Best: lr=2" in cards
    assert summary.overview["0 overview/0 final score"] == [(100, 12)]
    assert summary.overview["0 overview/1 return"] == summary.scalars[RETURN] == [(80, 6), (100, 14)]
    assert (summary.config["lr"], root.config, read_tensorboard(tmp_path / "lr=2/seed_0").config) == (
        2,
        {},
        {},
    )
    score = re.search(r"lr=2: (12.00) \[(\S+), (\S+)\]", capsys.readouterr().err)
    assert f"1. {score[0]}" in cards
    assert root.tables["ranking"][0][1].rows[0][::2] == tuple(score[0].split(": "))
    main(["plot", str(tmp_path), "--output", str(tmp_path / "a.md")])
    assert "| lr=2 | 3 | {} | {} to {} |".format(*score.groups()) in (tmp_path / "a.md").read_text()


@pytest.mark.parametrize("intervals", ["overview", "all"])
def test_no_chart_is_empty_or_in_error_and_by_default_none_is_a_lone_bound(tmp_path, intervals):
    log_a_sweep(TensorBoardLogger(tmp_path, intervals=intervals))
    runs = {folder.name: read_tensorboard(folder) for folder in (tmp_path / "lr=1").iterdir()}
    tags = [{*run.scalars, *run.overview} for run in runs.values()]
    assert any(tag.endswith("ci_low") for own in tags for tag in own) == (intervals == "all")
    charts = [chart for run in runs.values() for part in run.layout.category for chart in part.chart]
    assert {chart.title for chart in charts} == {"return"}
    for chart in charts:
        for band in chart.margin.series:  # a run with some of a band's tags shows "Missing Tags"
            assert {len({band.lower, band.value, band.upper} & own) for own in tags} == {0, 3}
        for pattern in chart.multiline.tag:
            assert any(re.match(pattern, tag) for own in tags for tag in own)
    if intervals == "overview":
        (tag,) = runs["ci_low"].overview
        ends = [runs[name].overview[tag][0][1] for name in ("ci_low", "summary", "ci_high")]
        assert ends == pytest.approx([-3.57, 3, 9.57], abs=0.1)


def test_a_card_names_its_setting_and_every_seed_of_an_alarm(tmp_path, cards):
    runs = [{"lr": 0.5, "gamma": gamma, "seed": seed} for gamma in (0.9, 1) for seed in range(3)]
    with Reporter(Monitor([MetricsCallback("health")]), TensorBoardLogger(tmp_path), runs=runs) as reporter:
        for step in range(4608, 55_297, 4608):
            alarm = Alarm("kl_spike", "A, b.") if step == 55_296 else None
            reporter.log([{RETURN: step / 100, "alarm": alarm}] * 6, step)
    text = " ".join(cards)
    assert "gamma=0.9 Final score, the IQM of 3 seeds: 525.3 [525.3, 525.3] It learns" in text
    assert re.search(r"kl_spike at step 55,296\D+0\D+1\D+2", text)


def test_wandb_hides_details_and_keeps_the_best_return(tmp_path):
    with Delivery([WandbLogger(dir=tmp_path)], RunInfo()) as delivery:
        for step, score in enumerate([-5.0, -2.0, np.nan, -3.0]):
            delivery.send(Record(step, {RETURN: score, "episode/return/std": 1.0, "mine/std": 1.0}))
    run = read_wandb(tmp_path)
    assert run.hidden == {"env_step", "episode/return/std"}
    assert (run.summary[f"best/{RETURN}"], run.values(RETURN)[-1]) == (-2, -3)


def test_wandb_warns_once_of_too_many_values(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("rollscope.loggers.wandb_run.ADVISED_VALUES", 100)
    with Delivery([WandbLogger(dir=tmp_path)], RunInfo()) as delivery:
        for step in range(150):
            delivery.send(Record(step, {"x": 1.0}))
    (warning,) = (record.message for record in caplog.records if record.name == "rollscope")
    assert "51 rows with 102 values" in warning
    assert 'report_every="auto"' in warning


class Ends(Logger):
    def write(self, record):
        pass

    def write_ending(self, ending):
        self.ending = ending


@pytest.mark.parametrize(
    ("error", "ending", "code"),
    [(KeyError(), "failed", 1), (KeyboardInterrupt(), "interrupted", 255), (SystemExit(0), None, 0)],
)
def test_wandb_shows_how_the_loop_ended(tmp_path, error, ending, code):
    with suppress(type(error)), Reporter(Monitor([]), WandbLogger(dir=tmp_path)) as reporter:
        reporter.log({"x": 1})
        raise error
    run = read_wandb(tmp_path)
    assert (run.summary.get("ending"), run.exit_code) == (ending, code)


def test_a_finally_sees_the_failure_and_a_retry_does_not():
    first, retry = Ends(), Ends()
    reporter = Reporter(Monitor([]), first)
    try:
        try:
            sys.exit(3)
        finally:
            reporter.close()
    except SystemExit:
        Reporter(Monitor([]), retry).close()
    assert (first.ending, retry.ending) == ("failed", "finished")


@pytest.mark.filterwarnings("ignore:Not logged")
@pytest.mark.parametrize(("action", "ending"), [("stop", "alarm"), ("raise", "alarm"), ("warn", "finished")])
def test_a_stop_by_an_alarm_is_an_ending_of_its_own(action, ending):
    monitor, rollout = (
        Monitor([MetricsCallback("health", health=HealthConfig(action=action))]),
        one_env([np.nan]),
    )
    with suppress(AlarmError), Reporter(monitor, ends := Ends()) as reporter:
        reporter.report(monitor.drain(monitor.observe(monitor.init(rollout=rollout), rollout=rollout))[1])
    assert ends.ending == ending


def test_config_objects_give_their_fields_at_any_depth(tmp_path):
    from ml_collections import ConfigDict

    hydra = OmegaConf.create({"lr": 0.5, "sizes": [8, "${lr}"], "later": "???", "out": "${hydra:run.dir}"})
    config = Namespace(hydra=hydra, more=[{"net": ConfigDict({"a": {"b": Namespace(c=1)}})}])
    assert plain(config) == {
        "hydra": {"lr": 0.5, "sizes": [8, 0.5], "later": "???", "out": "${hydra:run.dir}"},
        "more": [{"net": {"a": {"b": {"c": 1}}}}],
    }
    with Reporter(Monitor([]), TensorBoardLogger(tmp_path), config=config) as reporter:
        reporter.log({"x": 1})
    assert read_tensorboard(tmp_path).config["hydra/sizes"] == "[8, 0.5]"
    with pytest.raises(InputError, match="dict or a config object, not str"):
        Reporter(Monitor([]), [], config="settings.yaml")


@pytest.mark.parametrize("fps", [0.5, 25, 30, 45, 60, 120])
@pytest.mark.parametrize("channels", [(), (1,), (3,)])
def test_a_video_lasts_as_long_as_its_frames(fps, channels):
    video = Video.of([np.full((4, 6, *channels), 3 * index, np.uint8) for index in range(70)], fps)
    frames = ImageSequence.all_frames(Image.open(io.BytesIO(video.gif)))
    milliseconds = [frame.info["duration"] for frame in frames]
    assert sum(milliseconds) == pytest.approx(70_000 / fps, rel=0.02)
    assert min(milliseconds) >= 20
    assert (video.width, frames[-1].convert("L").getpixel((0, 0))) == (6, 207)


def test_remote_paths_are_refused_before_training(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for path in ("gs://bucket/run", Path("s3://bucket/run")):
        for taker in (CheckpointCallback, TensorBoardLogger):
            with pytest.raises(InputError, match="not a local path"):
                taker(path)
    assert main(["train", "--logdir", "gs://bucket/run"]) == 2
    assert "not a local path" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_the_console_never_shows_the_strong_seed_as_the_summary(capsys):
    with Reporter(Monitor([]), ConsoleLogger()) as reporter:
        reporter.log([{RETURN: 5}, {RETURN: 7}], 1)
        reporter.log([{RETURN: 500}, {}], 2)
    assert "step 2  IQM of 2 seeds:  return 6 [" in capsys.readouterr().err
