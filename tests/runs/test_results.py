"""`load_runs` and `rollscope plot`."""

import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from rollscope import InputError, Monitor, Reporter, load_runs
from rollscope.cli import main
from rollscope.loggers import JsonlLogger, read_jsonl
from rollscope.runs.ranking import ranking_of
from rollscope.runs.tables import read_tables
from tests.helpers import ROOT, output_of, python

KEY = "episode/return/mean"


def store(folder, curve, steps=range(10, 101, 10), resume_step=None, **config):
    with Reporter(
        Monitor([]), JsonlLogger(folder / "metrics.jsonl"), config=config, resume_step=resume_step
    ) as reporter:
        for step in steps:
            reporter.log({KEY: curve(step) if callable(curve) else curve}, step)


def store_sweep(folder, scores, setting="lr"):
    runs = [{setting: value, "seed": seed} for value, own in scores.items() for seed in range(len(own))]
    with Reporter(Monitor([]), JsonlLogger(folder / "metrics.jsonl"), runs=runs) as reporter:
        for step in (10, 20):
            reporter.log([{KEY: score, "lr": step} for own in scores.values() for score in own], step)
        reporter.log([{"eval/score": 7}] * len(runs), 20)


def ranked(*paths, **options):
    return ranking_of(read_tables(paths, [KEY]), KEY, **options)


def test_a_frame_has_a_row_for_each_run_and_step(tmp_path):
    store_sweep(tmp_path / "sweep", {0.1: [1, 2], 0.2: [3, math.inf]})
    frame = load_runs(tmp_path, tmp_path / "sweep/metrics.jsonl")
    assert list(frame) == ["run", "group", "seed", "step", "lr", KEY, "logged/lr", "eval/score"]
    assert frame.iloc[-1].tolist() == ["sweep/lr=0.2/seed_1", "lr=0.2", 1, 20, 0.2, math.inf, 20, 7]
    assert (len(frame), frame["eval/score"].count()) == (8, 4)
    assert list(load_runs(tmp_path, keys="e*/score"))[4:] == ["lr", "eval/score"]
    assert list(load_runs(tmp_path, keys=[KEY]))[4:] == ["lr", KEY]


def test_folders_are_seeds_of_their_settings_with_resumes_applied(tmp_path):
    store(tmp_path / "a/0", 1, seed=0, net={"sizes": [8, 8]}, step=1, same=1e6)
    store(tmp_path / "a/0", 2, [60], resume_step=50, seed=0, net={"sizes": [8, 8]}, step=1, same=1e6)
    store(tmp_path / "a/1", 3, [10], seed=1, net={"sizes": [8, 8]}, step=1, same=10**6)
    store(tmp_path / "b", 4, [10], seed=0, net={"sizes": [4]}, step=2, same=1e6)
    frame = load_runs(tmp_path)
    assert list(frame)[4:] == ["net.sizes", "setting/step", KEY]
    assert frame.groupby("run")[KEY].apply(list).to_dict() == {"a/0": [1] * 5 + [2], "a/1": [3], "b": [4]}
    assert frame.groupby("net.sizes")["seed"].nunique().to_dict() == {(8, 8): 2, (4,): 1}


def test_the_first_releases_run_loads_as_its_records():
    (file,) = ROOT.glob("tests/stored/format_1_training/**/metrics.jsonl")
    records = [record for record in read_jsonl(file) if record.run == 1]
    expected = {(record.step, key): value for record in records for key, value in record.scalars.items()}
    frame = load_runs(file)
    second = frame[frame["seed"] == frame["seed"].max()].set_index("step")
    assert {place: second.loc[place] for place in expected} == pytest.approx(
        expected, nan_ok=True, rel=0, abs=0
    )
    assert second.iloc[:, 3:].count().sum() == sum(not math.isnan(value) for value in expected.values())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_was_saved_again_or_cut_off_loads_the_same(tmp_path, encoding):
    with Reporter(Monitor([]), JsonlLogger(file := tmp_path / "metrics.jsonl")) as reporter:
        reporter.log({'a"b\\é': 1, "\ud800": math.nan, "x": -math.inf}, 1)
        reporter.log({'a"b\\é': 2, "x": math.inf}, 2)
    clean = load_runs(file)
    assert (clean['a"b\\é'].tolist(), clean["x"].tolist()) == ([1, 2], [-math.inf, math.inf])
    file.write_text(file.read_text("utf-8") + '{"format":1,"st', encoding, newline="\r\n")
    assert load_runs(file).equals(clean)
    assert load_runs(file, keys='a"b\\é')['a"b\\é'].tolist() == [1, 2]


def test_the_estimates_are_those_of_scipy(tmp_path):
    rng = np.random.default_rng(0)
    scores = {1: rng.normal(3, 2, 11).round(), 2: rng.normal(1, 2, 9).round(), 3: [0.0]}
    store_sweep(tmp_path, scores, "n")
    ranking = ranked(tmp_path)
    assert [standing.name for standing in ranking.standings] == ["n=1", "n=2", "n=3"]
    for standing, own in zip(ranking.standings, scores.values(), strict=True):
        assert [standing.score, *standing.curve.values] == pytest.approx([stats.trim_mean(own, 0.25)] * 3)
        wins = stats.mannwhitneyu(scores[1], own).statistic / (11 * len(own))
        assert ranking.chance_that_the_best_beats(standing) == pytest.approx(wins)
    assert ranking.standings[2].interval is None
    lowest = ranked(tmp_path, lower_is_better=True)
    assert lowest.standings[0].name == "n=3"
    assert lowest.chance_that_the_best_beats(lowest.standings[-1]) > 0.5


def test_runs_of_other_lengths_and_intervals_line_up(tmp_path):
    store(tmp_path / "a", lambda step: step, range(1, 1001), lr=1, seed=0)
    store(tmp_path / "b", lambda step: 3 * step, range(70, 1401, 70), lr=1, seed=1)
    store(tmp_path / "c", lambda step: 1.5 * step, range(300, 3001, 300), lr=2, seed=0)
    ranking = ranked(tmp_path)
    assert [(each.name, each.score) for each in ranking.standings] == [("lr=1", 1900), ("lr=2", 1425)]
    assert "a ends at step 1,000, and the longest run at 3,000" in ranking.notes[0]
    steps, values = ranking.standings[0].curve
    assert (steps[0], 990 < steps[-1] <= 1000, values) == (70, True, pytest.approx(2 * steps))
    later = ranked(tmp_path, at=3000)
    assert [each.score for each in later.standings] == [1.5 * 2850]
    assert later.notes == ["Left out, for want of values near step 3,000: a, b."]


def test_runs_that_only_look_alike_are_not_pooled_in_silence(tmp_path):
    for name, score in {"old/x": 1, "old/y": 2, "new/x": 5, "new/y": 6}.items():
        store(tmp_path / name, score)
    store(tmp_path / "broken/x", math.nan)
    ranking = ranked(tmp_path)
    assert [each.name for each in ranking.standings] == ["new/y", "new/x", "old/y", "old/x"]
    assert ["same settings" in ranking.notes[0], "broken/x" in ranking.notes[1]] == [True, True]
    by_folder = ranked(tmp_path, by=["folder"]).standings
    assert [(each.name, each.score) for each in by_folder] == [("folder=new", 5.5), ("folder=old", 1.5)]
    with pytest.warns(UserWarning, match="same settings"):
        load_runs(tmp_path)


def test_grouping_by_one_setting_names_the_others(tmp_path):
    for lr, gamma in [(1, 0.9), (1, 0.8), (2, 0.9)]:
        store(tmp_path / f"{lr}-{gamma}", lr, lr=lr, gamma=gamma)
    assert ranked(tmp_path, by=["lr"]).notes == [
        "A group's runs differ in gamma, and are taken as its seeds."
    ]


def test_the_figure_and_the_table_keep_text_as_text(tmp_path, capsys):
    store_sweep(tmp_path, {"$x^$<b>&": [1000.1, 1000.3], "\x1b[2J": [1000.5, 1000.7]}, "_a")
    for name, opening in {"a.svg": b"<?xml", "new/a.PDF": b"%PDF", "a.png": b"\x89PNG"}.items():
        assert main(["plot", str(tmp_path), "--output", str(tmp_path / name)]) == 0
        assert (tmp_path / name).read_bytes().startswith(opening)
    assert {"_a=$x^$<b>&", "_a=\\x1b[2J"} <= set(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    best, other = (re.split("  +", line) for line in capsys.readouterr().out.splitlines()[1:3])
    assert best[:3] == ["_a=\\x1b[2J", "2", "1,000.6000"]
    assert other[-1] == "1.00"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--key", "return"], "nearest are: episode/return/mean"),
        (["--key", "episode/retrun/mean"], "nearest are: episode/return/mean"),
        (["--by", "lrr"], "setting 'lrr'. The nearest are: lr"),
        (["--output", "a.jpg"], ".pdf, .svg, .png"),
        (["--output", "metrics.jsonl/a.pdf"], "Cannot write"),
        (["--at", "1e6"], "ends at step 100"),
        (["absent"], "Cannot read"),
    ],
)
def test_bad_requests_name_their_cause(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    store(tmp_path, 1, lr=1)
    assert main(["plot", ".", *flags]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "holds no run"),
        ("", "no whole record"),
        ('{"format":1,"step":1,"run":0,"num_runs":1,"scalars":{"x":"a"}}', "line 1: not a valid record"),
        ('{"format":1,"step":1}', "line 1: not a valid record"),
        ("[1]", "line 1: not a rollscope record"),
    ],
)
def test_what_is_no_run_is_refused(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "metrics.jsonl").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_runs(tmp_path)


@pytest.mark.slow
def test_a_sweep_goes_to_a_ranked_pdf_in_two_commands(tmp_path):
    train = "train --sweep learning_rate=1e-6,3e-3 --seeds 2 --total-steps 20000 --level episodes --logdir r"
    assert "rollscope plot r" in output_of(python("-m", "rollscope", *train.split(), cwd=tmp_path))
    code = "import sys; from rollscope.cli import main; main(['plot', 'r']); assert 'jax' not in sys.modules"
    rows = output_of(python("-c", code, cwd=tmp_path)).splitlines()[1:3]
    assert [row.split()[:2] for row in rows] == [["learning_rate=0.003", "2"], ["learning_rate=1e-06", "2"]]
    assert (tmp_path / "curves.pdf").stat().st_size
