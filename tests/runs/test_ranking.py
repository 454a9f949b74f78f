"""No run that diverged, stopped early, was copied, linked or continued changes a ranking in silence."""

import math
import shutil

import numpy as np
import pytest
from scipy import stats

from rollscope import load_runs
from rollscope.cli import main
from rollscope.core.records import Alarm
from rollscope.loggers import JsonlLogger, Logger
from rollscope.runs.loading import load
from rollscope.runs.ranking import ranking_of
from tests.helpers import output_of, python
from tests.runs.made import KEY, store, store_seeds

LONG = range(10, 1001, 10)


def breaks(value, at, into=math.nan):
    return lambda step: value if step < at else into


def test_the_estimates_are_those_of_scipy(tmp_path, ranked):
    rng = np.random.default_rng(0)
    scores = {1: rng.normal(3, 2, 11).round(), 2: rng.normal(1, 2, 3).round(), 3: [-9.0]}
    for n, own in scores.items():
        store_seeds(tmp_path / str(n), own, [10], n=n)
    ranking = ranked(tmp_path)
    assert ranking.column("score") == pytest.approx([stats.trim_mean(own, 0.25) for own in scores.values()])
    wins = stats.mannwhitneyu(scores[1], scores[2]).statistic / 33
    assert ranking.column("p_best_beats_it") == [None, pytest.approx(wins), 1]
    student = stats.ttest_1samp(scores[2], 0).confidence_interval()
    assert ranking.column("low")[1:] == [pytest.approx(student.low, abs=0.1), None]
    lowest = ranked(tmp_path, "--lower-is-better")
    assert lowest.column("name") == ranking.column("name")[::-1]
    assert lowest.column("p_best_beats_it") == [None, 1, 1]
    for field in ("score", "low", "high"):
        assert lowest.groups[1][field] == pytest.approx(ranking.groups[1][field], rel=0.01)


def test_plot_and_the_loggers_give_one_score(tmp_path, ranked):
    class Outcomes(Logger):
        def write(self, record):
            pass

        def write_outcomes(self, outcomes):
            (self.outcome,) = outcomes

    loggers = [JsonlLogger(tmp_path / "metrics.jsonl"), live := Outcomes()]
    store(tmp_path, math.sin, range(7, 1000, 7), loggers=loggers)
    assert ranked(tmp_path).column("score") == [live.outcome.score]


@pytest.mark.parametrize("into", [math.nan, math.inf, {"episode/faulty": 3}])
@pytest.mark.parametrize("at", [0, 960])
@pytest.mark.parametrize(("sign", "flags"), [(1, []), (-1, ["--lower-is-better"])])
def test_a_diverged_seed_is_the_worst_and_is_named(tmp_path, ranked, into, at, sign, flags):
    store_seeds(tmp_path / "a", [sign * 500, *[breaks(sign * 500, at, into)] * 3], LONG, lr=1)
    store_seeds(tmp_path / "b", sign * np.array([398, 399, 401, 402]), LONG, lr=2)
    ranking = ranked(tmp_path, *flags)
    assert ranking.rows == [("lr=2", 4, sign * 400), ("lr=1", 4, None)]
    assert ranking.groups[1]["p_best_beats_it"] == 0.75
    assert f"a/3 diverged at step {at or 10}" in ranking.notes


@pytest.mark.parametrize(
    ("curve", "steps"),
    [
        (breaks(9, 110), LONG),
        (breaks(9, 110), range(10, 111, 10)),
        (lambda step: {KEY: 9, "alarm": Alarm("nonfinite", "") if step == 110 else None}, range(10, 111, 10)),
    ],
)
def test_an_early_divergence_does_not_move_the_ranking_there(tmp_path, ranked, curve, steps):
    store_seeds(tmp_path / "late", [lambda step: step] * 4, LONG, lr=1)
    store(tmp_path / "late/4", curve, steps, lr=1, seed=4)
    store_seeds(tmp_path / "early", [200] * 5, LONG, lr=2)
    ranking = ranked(tmp_path)
    assert ranking.rows == [("lr=1", 5, 950), ("lr=2", 5, 200)]
    assert "late/4 diverged at step 110" in ranking.notes


def test_a_nan_that_passes_is_no_divergence(tmp_path, ranked):
    store(tmp_path, lambda step: math.nan if step in (10, 90) else 5)
    assert ranked(tmp_path).column("score") == [5]


def test_a_run_ends_at_its_last_report_of_any_key(tmp_path, ranked):
    store(
        tmp_path / "a",
        lambda step: {"x": 0, KEY: 7 if step <= 51_200 else None},
        range(0, 61_441, 2048),
        lr=1,
    )
    store(tmp_path / "b", lambda step: step, range(0, 61_441, 2048), lr=2)
    assert ranked(tmp_path).rows == [("lr=2", 1, 0.95 * 61_440), ("lr=1", 1, 7)]


def test_at_leaves_out_a_run_that_does_not_reach_it(tmp_path, ranked, capsys):
    store(tmp_path / "good", 9, range(1000, 91_001, 1000), lr=1)
    store(tmp_path / "poor", 1, [50_000, 99_840], lr=2)
    ranking = ranked(tmp_path, "--at", 100_000)
    assert ranking.rows == [("lr=2", 1, 1)]
    assert "ended early: good (step 91,000)" in ranking.notes
    assert main(["plot", str(tmp_path), "--at", "105000"]) == 2
    assert "No run reaches step 105,000" in capsys.readouterr().err


def test_runs_of_other_lengths_are_scored_where_the_shortest_ends(tmp_path, ranked):
    store(tmp_path / "a", lambda step: step, range(1, 1001), lr=1, seed=0)
    store(tmp_path / "b", lambda step: 3 * step, range(70, 1401, 70), lr=1, seed=1)
    store(tmp_path / "c", lambda step: 1.5 * step, range(300, 3001, 300), lr=2, seed=0)
    ranking = ranked(tmp_path)
    assert ranking.rows == [("lr=1", 2, pytest.approx(1900)), ("lr=2", 1, pytest.approx(1425))]
    assert "a ends at step 1,000, and the longest run at 3,000" in ranking.notes


def test_runs_that_crashed_do_not_cut_the_others_short(tmp_path, ranked):
    store_seeds(tmp_path / "a", [lambda step: step] * 2, LONG, lr=1)
    store(tmp_path / "a/2", 0, lr=1, seed=2)
    store(tmp_path / "a/first try", 0, range(10, 801, 10), lr=1, seed=1)
    store(tmp_path / "b", 500, info={"total_steps": 1000}, lr=2)
    ranking = ranked(tmp_path)
    assert ranking.rows == [("lr=1", 2, 950)]
    assert "ended early: a/2 (step 100), a/first try (step 800), b (step 100)" in ranking.notes


def test_linked_empty_torn_and_joined_files_are_read_or_named(tmp_path, ranked):
    runs = tmp_path / "runs"
    for lr, place in enumerate(["elsewhere", "runs/torn", "x", "y"]):
        store(tmp_path / place, lr, info={"resume_step": 0}, lr=lr)
    (runs / "linked").symlink_to(tmp_path / "elsewhere")
    (runs / "loop").symlink_to(runs)
    (runs / "gone").symlink_to(tmp_path / "absent")
    with (runs / "torn/metrics.jsonl").open("a") as file:
        file.write('{"format":1,"step":11')
    for name, parts in {"joined": "xy", "empty": ""}.items():
        (runs / name).mkdir()
        text = "".join((tmp_path / part / "metrics.jsonl").read_text() for part in parts)
        (runs / name / "metrics.jsonl").write_text(text)
    ranking = ranked(runs)
    assert ranking.rows == [(f"lr={lr}", 1, lr) for lr in (3, 2, 1, 0)]
    assert "empty/metrics.jsonl holds no whole record" in ranking.notes
    assert "gone is a link to nothing" in ranking.notes


@pytest.mark.parametrize("flags", [[], ["--by", "lr"]])
def test_a_copy_counts_once(tmp_path, ranked, flags):
    store_seeds(tmp_path, [1, 5], lr=1)
    shutil.copytree(tmp_path / "1", tmp_path / "1 copy")
    ranking = ranked(tmp_path, *flags)
    assert ranking.rows[0][1:] == (2, 3)
    assert "1 copy is a copy of 1" in ranking.notes


@pytest.mark.parametrize("is_copied_first", [False, True])
def test_a_run_that_goes_on_in_a_second_folder_is_one_run(tmp_path, ranked, is_copied_first):
    store(tmp_path / "z", 1, range(10, 51, 10), info={"id": "r"}, total=50)
    if is_copied_first:
        shutil.copytree(tmp_path / "z", tmp_path / "a")
    store(tmp_path / "a", 2, range(60, 101, 10), info={"id": "r", "resume_step": 50}, total=100)
    assert ranked(tmp_path).rows[0][1:] == (1, 2)
    with pytest.warns(UserWarning, match="z is a copy of a" if is_copied_first else "a continues z"):
        frame = load_runs(tmp_path)
    assert (frame["run"].nunique(), frame[KEY].tolist()) == (1, [1] * 5 + [2] * 5)


def test_a_branch_with_other_settings_leaves_its_parent_whole(tmp_path, ranked):
    store(tmp_path / "a", 1, info={"id": "r"}, lr=1)
    for lr in (2, 3):
        store(tmp_path / str(lr), lr, range(60, 101, 10), info={"id": "r", "resume_step": 50}, lr=lr)
    assert ranked(tmp_path).rows == [(f"lr={lr}", 1, lr) for lr in (3, 2, 1)]


def test_two_runs_that_share_only_an_id_stay_two(tmp_path, ranked):
    for lr, score in [(1, 5), (2, 6), (3, 6)]:
        store(tmp_path / str(lr), score, info={"id": "mine"}, lr=lr)
    assert ranked(tmp_path).column("seeds") == [1, 1, 1]


@pytest.mark.parametrize(
    "own",
    [
        lambda lr, seed: {"train": {"seed": seed}},
        lambda lr, seed: {"SEED": str(seed), "env": {"seed": 100 + seed}},
        lambda lr, seed: {"seed": seed, "run_name": f"{lr}-{seed}", "output_dir": f"out/{lr}{seed}"},
        lambda lr, seed: {"seed": seed, "name": f"try{seed}", "hydra": {"run": {"dir": str(seed)}}},
    ],
)
def test_seeds_are_found_under_other_names_and_beside_labels(tmp_path, ranked, own):
    for lr in (1, 2):
        for seed in range(3):
            store(tmp_path / f"{lr}-{seed}", lr + seed, lr=lr, **own(lr, seed))
    assert ranked(tmp_path).rows == [("lr=2", 3, 3), ("lr=1", 3, 2)]


@pytest.mark.parametrize(("name", "best"), [("{}", "name=new"), ("{}_s{}", "name=new_s*")])
def test_a_name_that_alone_tells_settings_apart_does_so(tmp_path, ranked, name, best):
    for score, version in enumerate(["old", "new"]):
        for seed in range(2):
            store(tmp_path / f"{version}{seed}", score, seed=seed, name=name.format(version, seed))
    assert ranked(tmp_path).rows[0] == (best, 2, 1)


def test_runs_that_only_look_alike_are_not_pooled_in_silence(tmp_path, ranked):
    for name, score in {"old/x": 1, "old/y": 2, "new/x": 5, "new/y": 6}.items():
        store(tmp_path / "unseeded" / name, score)
        store(tmp_path / "seeded" / name, score, seed=ord(name[-1]))
    ranking = ranked(tmp_path / "unseeded")
    assert ranking.column("name") == ["new/y", "new/x", "old/y", "old/x"]
    assert "same settings" in ranking.notes
    assert ranked(tmp_path / "unseeded", "--by", "folder").rows == [
        ("folder=new", 2, 5.5),
        ("folder=old", 2, 1.5),
    ]
    assert ranked(tmp_path / "seeded").rows == [("new", 2, 5.5), ("old", 2, 1.5)]


def test_grouping_by_one_setting_names_the_others(tmp_path, ranked):
    for lr, gamma in [(1, 0.9), (1, 0.8), (2, 0.9)]:
        store(tmp_path / f"{lr}-{gamma}", lr, lr=lr, gamma=gamma)
    assert "A group's runs differ in gamma" in ranked(tmp_path, "--by", "lr").notes


def store_envs(folder, scores):
    for (algo, env), own in scores.items():
        store_seeds(folder / f"{algo}{env}", own, [10], algo=algo, env=env, budget=len(env))


@pytest.mark.parametrize("flags", [[], ["--by", "algo"]])
def test_a_setting_that_wins_in_each_env_wins_across_them(tmp_path, ranked, flags):
    small, large = np.array([1, 1.01, 1.02]), np.array([1000, 1001, 1002])
    store_envs(
        tmp_path,
        {("A", "s"): small + 1, ("B", "s"): small, ("A", "large"): large + 99, ("B", "large"): large},
    )
    best, other = ranked(tmp_path, *flags).groups
    assert (best["name"], best["seeds"], other["p_best_beats_it"]) == ("algo=A", 3, 1)
    assert 0.95 < best["low"] < best["score"] < best["high"] < 1.02
    assert best["envs"] == pytest.approx({"s": 2.01, "large": 1100})
    assert ranked(tmp_path, "--lower-is-better").column("name") == ["algo=B", "algo=A"]
    assert ranked(tmp_path, "--by", "algo,env").rows[0] == ("algo=A,env=large", 3, pytest.approx(1100))


def test_a_setting_gains_nothing_by_lacking_an_env(tmp_path, ranked):
    store_envs(tmp_path, {("A", "easy"): [1, 2], ("A", "hard"): [0, 1]})
    alone = ranked(tmp_path).column("score")
    store_envs(tmp_path, {("B", "easy"): [8, 9]})
    ranking = ranked(tmp_path)
    assert ranking.rows == [("algo=A", 2, *alone), ("algo=B", 2, None)]
    assert "algo=B has no run of hard" in ranking.notes


def test_reference_scores_give_rliables_estimates(tmp_path, ranked):
    rng, envs, (poor, good) = np.random.default_rng(0), "xyz", np.array([[0, -100, 5], [10, 0, 1000]])
    scores = {"A": rng.normal(0.8, 0.3, (5, 3)), "B": rng.normal(0.5, 0.3, (5, 3))}
    raw = {algo: (poor + own * (good - poor)).T for algo, own in scores.items()}
    store_envs(tmp_path, {(algo, env): raw[algo][index] for algo in raw for index, env in enumerate(envs)})
    (reference := tmp_path / "scores.yaml").write_text("x: [0, 10]\r\ny: [-100, 0]\r\nz: [5, 1e3]", "utf-16")
    ranking = ranked(tmp_path, "--reference", reference)
    assert ranking.column("score") == pytest.approx(
        [stats.trim_mean(own, 0.25, None) for own in scores.values()]
    )
    wins = stats.mannwhitneyu(*scores.values()).statistic.mean() / 25
    assert ranking.groups[1]["p_best_beats_it"] == pytest.approx(wins)
    scales = dict(zip(envs, zip(poor, good, strict=True), strict=True))
    best = ranking_of(load([tmp_path])[0], KEY, reference=scales).standings[0]
    assert best.shares_above(np.array([0.5, 1])) == pytest.approx(
        [(scores["A"] > t).mean() for t in (0.5, 1)]
    )


def test_each_env_is_scored_at_its_own_end_and_a_diverged_seed_is_the_worst_there(tmp_path, ranked):
    for algo, speed in {"A": 1, "B": 2}.items():
        store_seeds(tmp_path / algo / "x", [lambda step, k=speed: k * step] * 2, algo=algo, env="x")
        store_seeds(tmp_path / algo / "y", [lambda step, k=speed: k * step] * 2, LONG, algo=algo, env="y")
    assert ranked(tmp_path).groups[0]["envs"] == pytest.approx({"x": 190, "y": 1900})
    store_seeds(tmp_path / "C/x", [900, math.nan], algo="C", env="x")
    store_seeds(tmp_path / "C/y", [9000, math.nan], LONG, algo="C", env="y")
    assert ranked(tmp_path).rows[-1] == ("algo=C", 2, None)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--key", "return"], "nearest are: episode/return/mean"),
        (["--key", "episode/retrun/mean"], "nearest are: episode/return/mean"),
        (["--key", "episode/*"], "no pattern"),
        (["--by", "lrr"], "setting 'lrr'. The nearest are: lr"),
        (["--output", "a.jpg"], ".pdf, .svg, .png, .tex"),
        (["--output", "metrics.jsonl/a.csv"], "Cannot write"),
        (["--at", "1e6"], "ends at step 100"),
        (["--width", "0"], "inches"),
        (["--reference", "absent"], "Cannot read"),
        (["--reference", "metrics.jsonl"], "must have a line such as"),
        (["--reference", "other.yaml"], "lack pong"),
        (["--reference", "flat.yaml"], "a poor one and then a better one"),
        (["absent"], "Cannot read"),
    ],
)
def test_bad_requests_name_their_cause(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    store(tmp_path, 1, lr=1, env="pong")
    (tmp_path / "other.yaml").write_text("ant: [0, 1]")
    (tmp_path / "flat.yaml").write_text("pong: [1, 1]")
    assert main(["plot", ".", *flags]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_a_sweep_goes_to_a_ranked_pdf_in_two_commands(tmp_path):
    train = "train --sweep learning_rate=1e-6,3e-3 --seeds 2 --total-steps 20000 --level episodes --logdir r"
    trained = python("-m", "rollscope", *train.split(), cwd=tmp_path)
    assert "rollscope plot r" in output_of(trained)
    code = "import sys; from rollscope.cli import main; main(sys.argv[1:]); assert 'jax' not in sys.modules"
    tables = [output_of(python("-c", code, "plot", path, cwd=tmp_path)) for path in ("r", "r/tensorboard")]
    for table in tables:
        rows = [row.split() for row in table.splitlines()[1:3]]
        assert [row[:2] for row in rows] == [["learning_rate=0.003", "2"], ["learning_rate=1e-06", "2"]]
    assert tables[0] == tables[1]
    assert (tmp_path / "curves.pdf").stat().st_size
