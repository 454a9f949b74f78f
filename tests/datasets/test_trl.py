"""TRL's files have no total, no weights and no groups. Their advantages show all three."""

from pathlib import Path

import numpy as np
import pytest

from rollscope.core.errors import InputError
from rollscope.datasets import ProfileConfig, profile_rewards
from rollscope.datasets.formats.reader import RolloutReader
from rollscope.datasets.live.follow import Follower
from tests.datasets.files import as_parquet, notes, trl_rows, write


def random_step(step, weights, size=4, prompts=None, **options):
    rng = np.random.default_rng(step)
    prompts = prompts or [f"question {n}" for n in rng.choice(40, 8, replace=False)]
    scores = {name: rng.integers(0, 2, (len(prompts), size)) for name in weights}
    return trl_rows(step, prompts, scores, weights, **options)


def folder_of(tmp_path, steps):
    for rows in steps:
        as_parquet(tmp_path / f"completions_{rows[0]['step']:05d}.parquet", rows)
    return tmp_path


def verdicts(profile):
    return [row.verdict for row in profile.rows()]


def test_files_of_the_real_trainer_give_the_rewards_that_it_logged():
    """TRL 1.20 wrote these for a tiny Llama, with weights of 1 and 0.1 and two columns from `log_extra`."""
    profile = profile_rewards(Path(__file__).parent / "stored" / "trl")
    assert [report["profile/reward/mean"] for _, report in profile.curves()] == pytest.approx(
        [0.33125, 0.25625]
    )
    assert "reward + 0.1 × format_reward." in notes(profile)


@pytest.mark.parametrize("size", [2, 8])
@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize(
    "weights",
    [
        {"reward": 1, "format_reward": 1},
        {"score": 1, "format_reward": 0.1},
        {"right": 2, "tidy": 0.25, "long": -0.5, "watched": 0},
    ],
)
def test_the_advantages_show_the_weights(weights, scale, size, profile_of):
    rows = [row for step in range(1, 5) for row in random_step(step, weights, size, scale=scale)]
    expected = np.mean([sum(weight * row[name] for name, weight in weights.items()) for row in rows])
    summary = profile_of([row | {"gold": 72} for row in rows]).summary
    assert (summary["avg_reward"], summary["tasks"]) == (pytest.approx(expected), 32)


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ({"reward": [[1, 1]], "format_reward": [[1, 0]]}, "mixed"),
        ({"accuracy": [[0, 1]], "gold": [[72, 72]]}, "mixed"),
        ({"accuracy": [[1, 1]], "format": [[1, 1]]}, "constant"),
        ({"accuracy": [[0, 0]], "format": [[1, 1]]}, "constant"),
    ],
)
def test_a_weight_that_does_not_show_leaves_the_reward_out_and_the_verdict_in(scores, verdict, profile_of):
    rows = trl_rows(1, ["q"], scores)
    profile = profile_of(rows, k=(1,))
    (row,) = profile.rows()
    assert (row.verdict, row.avg_reward, row.unscored_samples) == (verdict, None, 0)
    assert (profile.summary["pass@1"], profile.summary["no_signal_rate"]) == (None, verdict == "constant")
    assert (row.avg_components.keys(), "--reward-weights" in notes(profile)) == (scores.keys(), True)
    assert profile.report()["profile/per_task"].rows[0][1] == verdict
    weights = dict(zip(scores, (1, 0.5), strict=True))
    expected = sum(weight * np.mean(scores[name]) for name, weight in weights.items())
    assert profile_of(rows, reward_weights=weights).summary["avg_reward"] == expected


def test_a_weight_for_no_component_is_refused(profile_of):
    with pytest.raises(InputError, match=r"'formt'.*accuracy, format"):
        profile_of(random_step(1, {"accuracy": 1, "format": 1}), reward_weights={"accuracy": 1, "formt": 1})


def test_the_format_alone_is_no_pass(profile_of):
    rows = trl_rows(1, "ab", {"right": [[0, 0], [0, 0]], "format": [[1, 1], [1, 0]]})
    profile = profile_of(rows, k=(1,))
    assert (verdicts(profile), profile.summary["pass@1"]) == (["constant", "mixed"], None)
    assert profile_of(rows, reward_key="right").summary["pass@1"] == 0


def test_a_function_that_gives_no_score_adds_nothing(profile_of):
    rows = trl_rows(1, "ab", {"right": [[1, 0, np.nan], [1, 1, 0]], "tidy": [[1, np.nan, np.nan], [0, 1, 1]]})
    found = [(row.avg_reward, row.unscored_samples) for row in profile_of(rows).rows()]
    assert found == [(1, 1), (4 / 3, 0)]


@pytest.mark.parametrize("prompts", [("see", "see"), ("see", "see", "other")])
def test_one_text_with_two_images_is_two_tasks(prompts, profile_of):
    rows = trl_rows(1, prompts, {"right": [[1, 1], [0, 0], [1, 0]][: len(prompts)]})
    assert verdicts(profile_of(rows)) == ["always_passes", "always_fails", "mixed"][: len(prompts)]


def test_a_total_in_a_file_of_ones_own_stays_the_reward(profile_of):
    rows = random_step(1, {"accuracy_reward": 1, "format_reward": 0.5})
    rows = [row | {"reward": row["accuracy_reward"] + 0.5 * row["format_reward"]} for row in rows]
    assert profile_of(rows).summary["avg_reward"] == pytest.approx(np.mean([row["reward"] for row in rows]))


@pytest.mark.parametrize(("prompts", "size", "steps"), [(3, 4, 9), (8, 4, 9), (4, 2, 9), (4, 2, 5)])
def test_an_evaluation_that_took_a_steps_file_stays_out_of_the_curve(prompts, size, steps, tmp_path):
    files = [random_step(step, {"right": 1}) for step in range(1, steps + 1)]
    for at in range(3, steps, 4):
        held_out = trl_rows(
            at + 1, [f"held out {n}" for n in range(prompts)], {"right": [[9] * size] * prompts}
        )
        files[at] = (files[at] + held_out)[-32:]
    profile = profile_rewards(folder_of(tmp_path, files))
    curve = {step: report["profile/reward/mean"] for step, report in profile.curves()}
    assert (max(curve.values()) < 1, 4 in curve) == (True, prompts * size < 32)
    assert profile.summary["breakdown"]["eval-4"]["avg_reward"] == 9


@pytest.mark.parametrize("steps_an_epoch", [1, 2, 8])
def test_training_prompts_that_are_not_shuffled_are_no_evaluation(steps_an_epoch, tmp_path):
    files = [
        random_step(step + 1, {"right": 1}, prompts=[f"{step % steps_an_epoch}-{n}" for n in range(4)])
        for step in range(9)
    ]
    assert [step for step, _ in profile_rewards(folder_of(tmp_path, files)).curves()] == list(range(1, 10))


def test_following_gives_early_steps_their_rewards_once_the_weights_show(tmp_path):
    weights = {"right": 1, "tidy": 0.5}
    folder_of(tmp_path, [trl_rows(1, "a", {"right": [[1, 0]], "tidy": [[1, 1]]}, weights)])
    follower = Follower([str(tmp_path)], None, ProfileConfig())
    assert [report.get("profile/reward/mean") for _, report in follower.poll(is_last=True)] == [None]
    folder_of(tmp_path, [random_step(2, weights)])
    assert dict(follower.poll(is_last=True))[1]["profile/reward/mean"] == 1


@pytest.mark.parametrize(("save", "suffix"), [(write, "jsonl"), (as_parquet, "parquet")])
def test_a_followed_file_that_is_deleted_in_mid_scan_leaves_the_others_whole(
    save, suffix, tmp_path, monkeypatch
):
    files = [tmp_path / f"completions_{step}.{suffix}" for step in range(4)]
    for step, file in enumerate(files):
        save(file, random_step(step, {"right": 1, "tidy": 0.5}))
    expected, read = profile_rewards([*files[:2], files[3]]).summary, RolloutReader.read

    def read_and_delete(reader, lines):
        reading = read(reader, lines)
        if any(rollout.step == 1 for rollout in reading.unsettled):
            files[2].unlink(missing_ok=True)
        return reading

    monkeypatch.setattr(RolloutReader, "read", read_and_delete)
    follower = Follower([str(tmp_path)], None, ProfileConfig())
    steps = [step for is_last in (False, True) for step, _ in follower.poll(is_last=is_last)]
    assert (steps, follower.profile().summary) == ([0, 1, 3], expected)
