"""`load_runs` on what `JsonlLogger` wrote."""

import math

import pytest

from rollscope import InputError, Monitor, Reporter, load_runs
from rollscope.loggers import JsonlLogger, read_jsonl
from tests.helpers import ROOT
from tests.runs.made import KEY, store


def store_sweep(folder, scores, setting="lr"):
    runs = [{setting: value, "seed": seed} for value, own in scores.items() for seed in range(len(own))]
    with Reporter(Monitor([]), JsonlLogger(folder / "metrics.jsonl"), runs=runs) as reporter:
        for step in (10, 20):
            reporter.log([{KEY: score, "lr": step} for own in scores.values() for score in own], step)
        reporter.log([{"eval/score": 7}] * len(runs), 20)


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
    store(
        tmp_path / "a/0", 2, [60], info={"resume_step": 50}, seed=0, net={"sizes": [8, 8]}, step=1, same=1e6
    )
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


def test_a_key_beyond_ascii_can_be_asked_for(tmp_path):
    store(tmp_path, lambda step: {"récompense": step}, [1, 2])
    typed = b"r\xc3\xa9compense".decode()  # a new string, as from the command line
    assert load_runs(tmp_path, keys=typed)[typed].tolist() == [1, 2]


def test_numbers_at_the_edge_load(tmp_path):
    store(tmp_path / "a", 1.7e308, lr="0.001", seed=2**63 + 5)
    store(tmp_path / "b", -1.7e308, lr=0.001, seed=1)
    frame = load_runs(tmp_path).groupby("run").last()
    assert frame[["group", "seed", KEY]].values.tolist() == [
        ["all runs", 2**63 + 5, 1.7e308],
        ["all runs", 1, -1.7e308],
    ]


def test_seconds_leave_out_the_pause_before_a_resume(tmp_path, monkeypatch):
    clock = iter([100, 101, 103, 109, 5000, 5004])
    monkeypatch.setattr("rollscope.loggers.jsonl.time", type("Time", (), {"time": clock.__next__}))
    store(tmp_path, 1, [1, 2, 3, 4])
    store(tmp_path, 1, [4, 5], info={"resume_step": 3})
    assert load_runs(tmp_path, wall_time=True)["seconds"].tolist() == [0, 1, 3, 3, 7]


def test_a_long_load_shows_progress_on_a_terminal(tmp_path, capsys, monkeypatch):
    store(tmp_path, 1)
    load_runs(tmp_path)
    assert not capsys.readouterr().err
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    load_runs(tmp_path)
    assert "100%" in capsys.readouterr().err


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
