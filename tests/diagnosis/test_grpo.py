"""Each fault of a GRPO loop gets its name, and the right variants stay silent."""

import json
import re
import shlex

import httpx
import numpy as np
import pytest

from rollscope.cli import main
from rollscope.core.errors import InputError
from rollscope.datasets import LiveProfile
from rollscope.datasets.live import arrays
from rollscope.diagnosis.findings.history import Histories
from rollscope.diagnosis.summary import diagnoses_of
from rollscope.loggers import JsonlLogger, MemoryLogger
from tests.datasets.files import as_parquet, verl_rollout, write
from tests.diagnosis.grpo_loop import Loop
from tests.helpers import ROOT
from tests.viewer.serving import viewing

pytestmark = pytest.mark.filterwarnings("ignore:Nothing says which reward passes")

VARIANTS = {
    "grpo": "GRPO or",
    "dr": "Dr. GRPO",
    "rloo": "RLOO:",
    "dapo": "DAPO",
    "batch": "batch's deviation",
}


def logged(steps):
    with LiveProfile([memory := MemoryLogger()]) as live:
        for arguments in steps:
            live.log(**arguments)
    return memory.records


def findings(records):
    histories = Histories()
    for record in records:
        histories.add(record)
    return {finding.name: finding.message for finding in diagnoses_of(histories, {})[0].findings}


def stages(records):
    return {state.stage: state for record in records for state in record.stages}


def trained(loop, *left_out):
    return logged({k: v for k, v in arguments.items() if k not in left_out} for arguments, _ in loop)


@pytest.mark.parametrize(
    ("fault", "name", "words"),
    [
        ("tiled", "advantage_mismatch", "prompts are tiled"),
        ("uneven", "advantage_mismatch", "groups are uneven"),
        ("no epsilon", "advantage_mismatch", "deviation near zero"),
        ("missing reward", "advantage_mismatch", "missing reward"),
        ("shared seed", "identical_rollouts", "a seed of its own"),
        ("temperature", "sampler_mismatch", "one temperature"),
        ("stale sampler", "sampler_mismatch", "each update's weights"),
        ("high rate", "entropy_collapse", "has stalled"),
        ("hackable", "reward_hacking", "accuracy fell"),
        ("paid by length", "reward_hacking", "length alone"),
        ("entropy bonus", "length_runaway", "share cut off"),
        ("verifier", "no_signal", "verifier passes nothing"),
        ("shaping", "no_signal", "100% differ only by shaping"),
    ],
)
def test_each_fault_comes_first_under_its_name(fault, name, words):
    (first, message), *_ = findings(trained(Loop(1, fault=fault, steps=50))).items()
    assert (first, words in message) == (name, True)
    assert re.search(r"See task \d+@\d+\.$", message)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 10))])
@pytest.mark.parametrize("variant", VARIANTS)
def test_sound_runs_learn_stay_silent_and_are_named(variant, seed):
    group, rate, shaping = (8, 4, 16)[seed % 3], (8, 16, 40, 6)[seed % 4], (0, 0.1)[seed % 2]
    records = trained(Loop(seed, variant, group=group, rate=rate, shaping=shaping, steps=60))
    accuracy = [value for record in records if (value := record.scalars.get("profile/component/accuracy"))]
    assert np.mean(accuracy[-10:]) > accuracy[0] + 0.2
    assert (findings(records), {state.status for state in stages(records).values()}) == ({}, {"matches"})
    assert VARIANTS[variant] in stages(records)["advantages"].detail


def test_a_shared_seed_shows_in_the_lengths_alone():
    records = trained(Loop(fault="shared seed", steps=2), "log_probs", "sampler_log_probs")
    assert list(findings(records)) == ["identical_rollouts"]


def test_a_policy_that_starts_uniform_and_becomes_sure_has_no_shared_seed():
    rng, logits, steps = np.random.default_rng(0), np.zeros((16, 4)), []
    for step in range(60):
        log_probs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        answers = (log_probs[:, None] + rng.gumbel(size=(16, 8, 4))).argmax(-1)
        rewards = (answers == 0) & (np.arange(16) > 3)[:, None]
        np.add.at(logits, (np.arange(16)[:, None], answers), rewards - rewards.mean(1, keepdims=True))
        taken = np.take_along_axis(log_probs, answers, 1)[..., None]
        steps.append({"step": step, "ids": range(16), "rewards": rewards, "log_probs": taken})
    assert "identical_rollouts" not in findings(logged(steps))


REWARDS = np.random.default_rng(0).choice([0, 0.1, 0.7, 1], (12, 8)).astype(np.float32)
REWARDS[0], REWARDS[1] = 0.7, [0] * 7 + [1]
GAPS, STD = REWARDS - REWARDS.mean(1, keepdims=True), REWARDS.std(1, ddof=1, keepdims=True)
GRPO = GAPS / (STD + 1e-6)
OTHERS_STD = np.array([[np.delete(row, at).astype(float).std(ddof=1) for at in range(8)] for row in REWARDS])
IS_FIRST = np.arange(96).reshape(12, 8) == 16


def judged(advantages, **arguments):
    records = logged(
        [{"step": 0, "ids": range(12), "rewards": REWARDS, "advantages": advantages} | arguments]
    )
    return stages(records)["advantages"], [alarm.name for alarm in records[0].alarms]


def with_missing(as_zero):
    rewards = np.where(IS_FIRST, np.nan, REWARDS)
    counted = np.nan_to_num(rewards) if as_zero else rewards
    return {"rewards": rewards, "advantages": np.nan_to_num(counted - np.nanmean(counted, 1, keepdims=True))}


def as_gdpo():
    parts = {"right": REWARDS > 0.5, "tidy": np.roll(REWARDS, 1, 1)}
    scores = [
        (x - x.mean(1, keepdims=True)) / (x.std(1, ddof=1, keepdims=True) + 1e-4) for x in parts.values()
    ]
    return {
        "rewards": sum(parts.values()),
        "components": parts,
        "advantages": sum(scores) / sum(scores).std(),
    }


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"advantages": GAPS / (REWARDS.std(1, keepdims=True) + 1e-4)}, "GRPO or"),
        ({"advantages": (GRPO.view(np.uint32) & 0xFFFF0000).view(np.float32)}, "GRPO or"),
        ({"advantages": np.where(IS_FIRST, 0, GRPO), "cut_offs": IS_FIRST}, "GRPO or"),
        ({"advantages": GAPS / GAPS.std()}, "batch's deviation"),
        ({"advantages": GAPS * 8 / 7 / np.where(OTHERS_STD > 0, OTHERS_STD + 1e-6, 1)}, "RLOO's baseline"),
        ({"advantages": GAPS * 10}, "a factor"),
        (
            {"advantages": GRPO.ravel(), "rewards": REWARDS.ravel(), "ids": np.repeat([*range(11), 3], 8)},
            "GRPO or",
        ),
        (with_missing(as_zero=False), "Dr. GRPO"),
        (with_missing(as_zero=True), "Dr. GRPO"),
        (as_gdpo(), "GDPO"),
    ],
)
def test_other_right_advantages(arguments, name):
    state, alarms = judged(**arguments)
    assert (state.status, name in state.detail, alarms) == ("matches", True, [])


@pytest.mark.parametrize(
    ("advantages", "words"),
    [
        (-GRPO, "sign is reversed"),
        (REWARDS, "No baseline"),
        ((REWARDS - REWARDS.mean()) / REWARDS.std(), "whole batch's mean"),
        (GAPS / (STD**2 + 1e-4), "the variance"),
        (GAPS * 8 / 7 / (OTHERS_STD + 1e-6), "deviation near zero"),
        (np.where(STD < 1e-6, 0.8, GRPO), "deviation near zero"),
        (
            (REWARDS.reshape(8, 12) - REWARDS.reshape(8, 12).mean(0)).reshape(12, 8),
            "as if the prompts were tiled",
        ),
        (
            (REWARDS.reshape(-1, 4) - REWARDS.reshape(-1, 4).mean(1, keepdims=True)).reshape(12, 8),
            "a prompt has 8",
        ),
        (np.roll(GRPO, 1), "No known mistake"),
    ],
)
def test_other_wrong_advantages(advantages, words):
    state, alarms = judged(advantages)
    assert (state.status, words in state.detail, alarms) == ("departs", True, ["advantage_mismatch"])


def test_a_method_of_ones_own_is_an_alarm_only_once_the_run_has_failed_to_learn():
    advantages = REWARDS - np.median(REWARDS, axis=1, keepdims=True)
    state, alarms = judged(advantages)
    assert (state.status, alarms) == ("departs", [])
    steps = ({"step": n, "ids": range(12), "rewards": REWARDS, "advantages": advantages} for n in range(50))
    assert "advantage_mismatch" in findings(logged(steps))


def tokens(width=30):
    rng = np.random.default_rng(0)
    log_probs, lengths = -rng.exponential(size=(12, 8, width)), rng.integers(1, width, (12, 8))
    mask = np.arange(width) < lengths[..., None]
    return log_probs, np.where(mask, log_probs + rng.normal(0, 0.1, mask.shape), 99), mask


def ragged(values, mask):
    return [
        [row[kept].tolist() for row, kept in zip(*group, strict=True)]
        for group in zip(values, mask, strict=True)
    ]


@pytest.mark.parametrize("form", ["mask", "flat", "lengths", "ragged"])
def test_the_samplers_figures_are_those_of_the_unmasked_tokens(form):
    trainer, sampler, mask = tokens()
    given = {"log_probs": trainer, "sampler_log_probs": sampler, "entropy": -2 * trainer}
    given = {
        "mask": given | {"mask": mask.astype(int)},
        "flat": {name: values.reshape(96, -1) for name, values in (given | {"mask": mask}).items()},
        "lengths": given | {"lengths": mask.sum(-1)},
        "ragged": {name: ragged(values, mask) for name, values in given.items()},
    }[form]
    figures = LiveProfile().log(0, range(12), REWARDS, **given)
    ratio = np.exp(trainer - sampler)[mask]
    expected = {
        "sampler_kl": np.mean(ratio - 1 - np.log(ratio)),
        "sampler_ess": ratio.mean() ** 2 / np.mean(ratio**2),
        "entropy": -2 * trainer[mask].mean(),
        "avg_output_tokens": mask.sum(-1).mean(),
    }
    assert {name: figures[f"profile/{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_a_large_step_is_judged_by_whole_groups_and_a_shift_is_named(monkeypatch):
    monkeypatch.setattr(arrays, "MOST_TOKENS", 1000)
    trainer, _, mask = tokens()
    given = {"log_probs": trainer, "sampler_log_probs": np.roll(trainer, 1, -1), "mask": mask}
    (record,) = logged([{"step": 0, "ids": range(12), "rewards": REWARDS, **given}])
    assert re.search(r"shifted by a token.* See task [0369]@0", record.alarms[0].message)
    assert record.scalars["profile/avg_output_tokens"] == mask.sum(-1).mean()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"advantages": np.zeros((2, 5))}, "`advantages` has the shape"),
        ({"log_probs": np.zeros(2)}, "`log_probs` has the shape .* an axis of tokens"),
        ({"entropy": [1, 2]}, "`entropy` must have a row"),
        ({"log_probs": np.zeros((2, 5)), "mask": np.ones((2, 4))}, "same number of tokens"),
        ({"sources": ["a"]}, "`sources` must have one name for each"),
    ],
)
def test_a_wrong_argument_is_named(wrong, message):
    with pytest.raises(InputError, match=message):
        LiveProfile().log(0, [0, 0], [0, 1], **wrong)


def test_each_source_has_its_own_tasks_and_curves():
    figures = LiveProfile().log(0, [0] * 4, [1, 1, 0, 0], sources=["math", "math", "code", "code"])
    keys = ("no_signal_rate", "source/math/pass@1", "source/code/reward/mean")
    assert [figures[f"profile/{key}"] for key in keys] == [1, 1, 0]


def diagnosed(capsys, *arguments):
    capsys.readouterr()
    assert main(["diagnose", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def stored(loop, folder):
    """Log a run, and write its rollouts as verl and TRL would."""
    for name in "verl", "trl/completions":
        (folder / name).mkdir(parents=True)
    with LiveProfile([JsonlLogger(folder / "run" / "metrics.jsonl")], prefix="train") as live:
        for given, tokens in loop:
            live.log(**given)
            step, verl, trl = given["step"], [], []
            for at, task in enumerate(given["ids"].tolist()):
                text = " ".join(map(str, tokens[at][given["mask"][at]]))
                parts = {name: float(scores[at]) for name, scores in given["components"].items()}
                verl.append(verl_rollout(task, "4", float(given["rewards"][at]), step, output=text, **parts))
                trl.append({"step": step, "prompt": f"q{task}", "completion": text, **parts})
                trl[-1]["advantage"] = float(given["advantages"][at])
            write(folder / "verl" / f"{step}.jsonl", verl)
            as_parquet(folder / "trl" / "completions" / f"completions_{step:05d}.parquet", trl)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("fault", "names"),
    [
        ("", []),
        ("hackable", ["reward_hacking"]),
        ("shared seed", ["identical_rollouts"]),
        ("entropy bonus", ["length_runaway"]),
    ],
)
def test_a_stored_run_and_its_rollout_files_give_the_same(fault, names, tmp_path, capsys):
    stored(Loop(fault=fault, steps=30, rate=10), tmp_path)
    for name in "run", "verl", "trl":
        assert [finding["name"] for finding in diagnosed(capsys, tmp_path / name)["findings"]][:1] == names
        assert main(["diagnose", str(tmp_path / name)]) == 0
        assert not re.search("episode|critic|Level|seeds", capsys.readouterr().out)


def test_advantages_in_files_are_replayed(tmp_path, capsys):
    stored(Loop(fault="tiled", steps=3), tmp_path)
    (finding,) = diagnosed(capsys, tmp_path / "trl", "--reward-weights", "accuracy=1")["findings"]
    assert (finding["name"], "tiled" in finding["message"]) == ("advantage_mismatch", True)
    statuses = [(each["stage"], each["status"]) for each in diagnosed(capsys, tmp_path / "run")["stages"]]
    assert statuses == [("rollout", "matches"), ("advantages", "departs"), ("ratio", "matches")]


@pytest.mark.heavy
def test_the_viewer_opens_what_a_finding_points_to(tmp_path, capsys):
    stored(Loop(fault="hackable", steps=20, rate=10), tmp_path / "a run")
    (finding,) = diagnosed(capsys, tmp_path / "a run" / "verl")["findings"]
    with viewing(*shlex.split(finding["message"].partition("rollscope view ")[2]), "--port", 0) as address:
        assert re.search(r'class="reward \w+">2<', httpx.get(address, trust_env=False).text)


def test_the_manuals_loop_gives_the_diagnosis_that_it_shows(tmp_path, monkeypatch, capsys):
    code, shown = re.findall(
        r"(?s)```(?:python|console)\n(.*?)```", (ROOT / "docs" / "grpo.md").read_text("utf-8")
    )
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    command, _, output = shown.partition("\n")
    assert (main(command.split()[2:]), capsys.readouterr().out) == (0, output)
