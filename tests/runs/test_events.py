"""TensorBoard's event files: our own, and others as CleanRL, SB3 and RSL-RL lay them out."""

import json
import math
import shutil

import numpy as np
import pytest
from tensorboardX import SummaryWriter

from rollscope import InputError, Monitor, Reporter, load_runs
from rollscope.cli import main
from rollscope.core.records import Alarm, CheckState, StageState
from rollscope.loggers import JsonlLogger, TensorBoardLogger
from rollscope.loggers.event_files import Event, framed
from tests.readback import read_tensorboard
from tests.runs.made import KEY, STEPS, store, store_seeds

SB3_RETURN = "rollout/ep_rew_mean"


def write(folder, points, text=None):
    """Write `(tag, value, step)` to a new file in the folder."""
    with SummaryWriter(folder, filename_suffix=f".{len(list(folder.glob('*')))}") as writer:
        if text:
            writer.add_text("hyperparameters", text)
        for point in points:
            writer.add_scalar(*point)


def cleanrl(folder, points, **settings):
    write(
        folder,
        points,
        "|param|value|\n|-|-|\n" + "\n".join(f"|{key}|{value}|" for key, value in settings.items()),
    )


def curve(tag, value, steps=STEPS):
    return [(tag, value, step) for step in steps]


def points_of(folder, key=KEY):
    frame = load_runs(folder).dropna(subset=key)
    return list(zip(frame["step"], frame[key], strict=True))


def test_the_values_are_those_that_tensorboard_reads(tmp_path):
    values = np.random.default_rng(0).normal(size=50).round()
    write(tmp_path, [(tag, value, step) for step, value in enumerate(values) for tag in "ab"])
    assert points_of(tmp_path, "b") == read_tensorboard(tmp_path).scalars["b"] == list(enumerate(values))


def test_scalars_as_tensors_are_read(tmp_path):
    tensors = [{"float_val": [1.5]}, {"tensor_content": np.float32(2.5).tobytes()}, {}]
    events = (
        Event(step=step, summary={"value": [{"tag": "a", "tensor": {"dtype": "DT_FLOAT", **tensor}}]})
        for step, tensor in enumerate(tensors)
    )
    (tmp_path / "events.out.tfevents.1.v2").write_bytes(b"".join(map(framed, events)))
    assert points_of(tmp_path, "a") == [(0, 1.5), (1, 2.5), (2, 0)]


def test_another_writers_tag_is_kept_in_a_section_named_like_ours(tmp_path):
    event = Event(step=3, summary={"value": [{"tag": "0 overview/return", "simple_value": 1.5}]})
    (tmp_path / "events.out.tfevents.1.host").write_bytes(framed(event))
    assert points_of(tmp_path, "0 overview/return") == [(3, 1.5)]


def test_a_torn_last_record_is_skipped_and_other_damage_is_named(tmp_path):
    write(tmp_path, curve("a", 1, [1, 2, 3]))
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    for cut in range(1, 38, 3):
        for padding in (b"", bytes(4096)):
            file.write_bytes(whole[:-cut] + padding)
            assert points_of(tmp_path, "a") == [(1, 1), (2, 1)]
    file.write_bytes(whole[:-50] + b"x" + whole[-49:])
    with pytest.raises(InputError, match=r"tfevents.*byte \d+ is damaged"):
        load_runs(tmp_path)


def test_a_restart_replaces_the_steps_that_it_repeats(tmp_path):
    write(tmp_path, curve(SB3_RETURN, 1, [1, 2, 3, 4, 5]) + curve("eval/mean_reward", 1, [2, 5]))
    write(tmp_path, curve(SB3_RETURN, 2, [3, 4]))
    write(tmp_path, curve("other/writer", 2, [1]))
    assert points_of(tmp_path) == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert points_of(tmp_path, "eval/episode/return/mean") == [(2, 1)]
    write(tmp_path, curve(SB3_RETURN, 3, [1, 2]))
    with pytest.warns(UserWarning, match="several starts"):
        assert points_of(tmp_path) == [(1, 3), (2, 3)]


def test_cleanrl_has_its_settings_and_each_episode_counts(tmp_path, ranked):
    for lr in (0.00025, 1e-05):
        for seed in (1, 2):
            episodes = [("charts/episodic_return", seed + lr * 4000 + extra, 100) for extra in (0, 10)]
            folder = tmp_path / f"CartPole-v1__ppo__{seed}__{int(lr * 1e6)}"
            cleanrl(folder, episodes, exp_name="ppo", seed=seed, env_id="CartPole-v1", lr=lr, api_key=lr)
    shutil.copytree(folder, tmp_path / "backup")
    rows = [("CleanRL lr=0.00025", 2, 7.5), ("CleanRL lr=1e-05", 2, pytest.approx(6.54))]
    assert ranked(tmp_path).rows == ranked(tmp_path, "--key", "charts/episodic_return").rows == rows


def test_baselines_join_our_runs_across_envs(tmp_path, ranked):
    for ours, theirs, scale in [("cartpole", "CartPole-v1", 100), ("gymnasium:Acrobot-v1", "Acrobot-v1", 1)]:
        store_seeds(tmp_path / "ours" / theirs, [3 * scale, 3.1 * scale], env=ours, gamma=0.9)
        for seed in (1, 2):
            write(tmp_path / "sb3" / theirs / f"PPO_{seed}", curve(SB3_RETURN, (2 + seed / 10) * scale))
            points = curve("charts/episodic_return", (1 + seed / 10) * scale)
            cleanrl(tmp_path / f"{scale}-{seed}", points, seed=seed, env_id=theirs, gamma=0.99)
    write(tmp_path / "sb3/A2C_1", curve(SB3_RETURN, 999))
    ranking = ranked(tmp_path)
    assert [row[:2] for row in ranking.rows] == [("rollscope", 2), ("sb3/PPO", 2), ("CleanRL", 2)]
    assert ranking.groups[1]["envs"] == pytest.approx({"Acrobot-v1": 2.15, "CartPole-v1": 215})
    assert "name an env: sb3/A2C_1" in ranking.notes


def test_sb3_runs_with_other_learning_rates_are_no_seeds(tmp_path, ranked):
    for number, rate in enumerate([3e-4, 3e-4, 1e-3], start=1):
        write(tmp_path / f"PPO_{number}", curve(SB3_RETURN, number) + curve("train/learning_rate", rate))
    assert ranked(tmp_path).rows == [("PPO learning_rate=0.001", 1, 3), ("PPO learning_rate=0.0003", 2, 1.5)]


def test_rsl_rl_goes_by_env_steps_with_the_settings_beside_it(tmp_path):
    for seed, gamma in [(0, 0.9), (1, 0.9), (2, 0.8)]:
        points = []
        for iteration, (collecting, learning) in enumerate([(1.31, 0.2), (0.52, 0.11)]):
            timings = {
                "total_fps": int(98_304 / (collecting + learning)),
                "collection_time": collecting,
                "learning_time": learning,
            }
            points += [(f"Perf/{tag}", value, iteration) for tag, value in timings.items()]
            points += [("Train/mean_reward", seed, iteration), ("Train/mean_reward/time", seed, 999)]
        write(tmp_path / str(seed), points)
        (params := tmp_path / str(seed) / "params").mkdir()
        (params / "agent.yaml").write_text(f"seed: {seed}\nalgorithm:\n  gamma: {gamma}\n")
        (params / "env.yaml").write_text(
            f"log_dir: /{seed}\nids: !!python/object/apply:builtins.slice [null]"
        )
    frame = load_runs(tmp_path)
    assert frame["step"].tolist() == [98_304, 196_608] * 3
    assert frame.groupby("group")[KEY].mean().to_dict() == {
        "RSL-RL algorithm.gamma=0.8": 2,
        "RSL-RL algorithm.gamma=0.9": 0.5,
    }


@pytest.mark.parametrize("runs", [None, [{"lr": lr, "seed": seed} for lr in (1, 2) for seed in (5, 6)]])
def test_our_own_event_files_load_as_the_jsonl_and_once_beside_it(tmp_path, runs):
    run_id = None
    for resume_step, steps in [(None, [1, 2, 3]), (1, [2])]:
        loggers = [TensorBoardLogger(tmp_path / "tensorboard"), JsonlLogger(tmp_path / "metrics.jsonl")]
        config = {"net": {"sizes": [8]}}
        with Reporter(
            Monitor([]), loggers, config=config, runs=runs, run_id=run_id, resume_step=resume_step
        ) as reporter:
            for step in steps:
                reporter.log([{KEY: run + len(steps), "x": math.inf} for run in range(4)], step)
        run_id = reporter.run_id
    expected = load_runs(tmp_path / "metrics.jsonl")
    assert expected[KEY].tolist() == [3, 1, 4, 2, 5, 3, 6, 4]
    assert load_runs(tmp_path).equals(expected)
    assert load_runs(tmp_path / "tensorboard").equals(expected)
    (tmp_path / "tensorboard").rename(tmp_path / "elsewhere")
    with pytest.warns(UserWarning, match="counted once"):
        assert len(load_runs(tmp_path)) == 8


def test_a_users_folders_that_look_like_ours_stay_runs_of_their_own(tmp_path, capsys):
    names = [f"runs/lr={lr}/seed_{seed}" for lr in (1, 2) for seed in (1, 2)]
    for name in names:
        loggers = [TensorBoardLogger(tmp_path / name)]
        store(tmp_path, 1, [1], loggers=loggers, lr=int(name[8]), seed=int(name[-1]), seeds=1)
    frame = load_runs(tmp_path / "runs")
    assert (frame["run"].tolist(), frame["seed"].tolist()) == (names, [1, 2, 1, 2])
    assert main(["diagnose", str(tmp_path / "runs")]) == 2
    assert "Name one run" in capsys.readouterr().err


def test_event_files_stand_in_for_a_jsonl_that_lacks_records_or_times(tmp_path):
    write(tmp_path, curve(SB3_RETURN, 1, [1, 2]))
    (file := tmp_path / "metrics.jsonl").write_text("")
    with pytest.warns(UserWarning, match="no whole record"):
        assert points_of(tmp_path) == [(1, 1), (2, 1)]
    file.write_text(json.dumps({"format": 1, "step": 2, "run": 0, "num_runs": 1, "scalars": {KEY: 5}}))
    assert points_of(tmp_path) == [(2, 5)]
    with pytest.warns(UserWarning, match="no times"):
        assert load_runs(tmp_path, wall_time=True)["seconds"].notna().tolist() == [True, True]


def findings_in(path, capsys):
    assert main(["diagnose", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["findings"]


@pytest.mark.parametrize(
    ("kl", "gain", "found"), [(0.005, 0.5, []), (1e-8, 0, ["learning_rate_too_low", "never_learnt"])]
)
def test_diagnose_reads_cleanrls_single_episodes(tmp_path, capsys, kl, gain, found):
    rng = np.random.default_rng(0)
    episodes = [("charts/episodic_return", rng.exponential(20) + gain * n, 500 + 100 * n) for n in range(400)]
    cleanrl(tmp_path, episodes + curve("losses/approx_kl", kl, range(512, 40_000, 512)), seed=1)
    assert [finding["name"] for finding in findings_in(tmp_path, capsys)] == found


def test_diagnose_reads_the_alarms_in_our_own_event_files(tmp_path, capsys):
    alarm = Alarm("kl_spike", "KL > 0.5, *far* <above>\nits usual.")
    store(
        tmp_path,
        lambda step: {KEY: 1, "a": alarm if step >= 30 else None},
        loggers=[TensorBoardLogger(tmp_path)],
    )
    (finding,) = findings_in(tmp_path, capsys)
    assert (finding["name"], finding["step"], finding["message"]) == (alarm.name, 30, alarm.message)


@pytest.mark.parametrize("seeds", [1, 2])
def test_diagnose_says_the_same_of_our_event_files_as_of_the_jsonl_after_a_resume(tmp_path, capsys, seeds):
    def run(notes, steps, **options):
        loggers = [TensorBoardLogger(tmp_path / "board"), JsonlLogger(tmp_path / "lines/metrics.jsonl")]
        with Reporter(Monitor([]), loggers, run_id="a", **options) as reporter:
            for step in steps:
                reporter.log([{KEY: step, **notes.get(step, {})}] * seeds, step)

    kept = {"stage": StageState("targets", "departs", "G is é"), "check": CheckState("own", "not run", "x")}
    void = {"stage": StageState("ratio", "departs", "void"), "alarm": Alarm("void", "void")}
    run({1: kept, 3: void}, [1, 2, 3])
    later = {"stage": StageState("sampling", "matches", "whole rows"), "alarm": Alarm("later", "late")}
    run({4: later}, [3, 4], resume_step=2)
    capsys.readouterr()
    found = []
    for name in ("board", "lines"):
        assert main(["diagnose", str(tmp_path / name), "--json"]) == 0
        found.append(json.loads(capsys.readouterr().out))
    assert found[0] == found[1]
    assert [each["stage"] for each in found[0]["stages"]] == ["targets", "sampling"]
    assert [each["name"] for each in found[0]["findings"]] == ["later"]
    assert read_tensorboard(tmp_path / "board" / ("seed_0" * (seeds > 1))).texts.keys() == {"alarms/later"}
