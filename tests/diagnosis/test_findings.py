import json
import math

import msgspec
import numpy as np
import pytest

from rollscope.core.records import Alarm, CheckState, Record, StageState
from rollscope.diagnosis.text import as_json, as_text
from tests.diagnosis.made import (
    COLLAPSING,
    FLAT,
    RISING,
    STEPS_A_REPORT,
    USUAL,
    diagnosed,
    exact,
    history_of,
    names,
    records_of,
    seeds_of,
)

KL, ENTROPY, EVAL = "policy/approx_kl/mean", "policy/entropy/mean", "eval/episode/return/mean"
ANNEALED = np.linspace(1, 0, 100)
TINY_STEPS = {KL: 1e-6, "learning_rate": 1e-5}
LARGE_GRADIENTS = {
    **USUAL,
    "grad_norm/mean": 900,
    "layers/critic/head/kernel/grad_norm": 900,
    "layers/actor/head/kernel/grad_norm": 0.3,
}


def normal(rng, level, count):
    return rng.normal(level, 100, count)


def cost(rng, level, count):
    return -rng.gamma(4, -level / 4, count)


def success(rng, level, count):
    return rng.random(count) < level


def actions(std, **more):
    return {**USUAL, "rollout_batch/action/mean": 0, "rollout_batch/action/std": std, **more}


HEALTHY = {
    "rising": (RISING, {}),
    "one episode a report": (RISING, {"episodes": 1}),
    "negative": (np.linspace(-1200, -150, 100), {"draw": cost}),
    "slight rise in much noise": (
        np.linspace(0, 40, 100),
        {"draw": normal, "others": {ENTROPY: math.log(2)}},
    ),
    "solved from the start": (np.full(100, 500.0), {"draw": exact, "others": TINY_STEPS}),
    "solved, with a cost": (np.full(100, -150.0), {"draw": cost, "others": TINY_STEPS}),
    "solved, with mishaps": (np.full(100, 0.95), {"draw": success}),
    "solved, with even noise": (np.full(100, 300.0), {"draw": normal}),
    "zero-sum game": (np.zeros(100), {"draw": exact, "others": {"episode/return/white/std": 1}}),
    "sparse, found late": (np.interp(np.arange(100), [80, 99], [0, 0.6]), {"draw": success}),
    "lucky first episodes": (np.r_[-80, -90, np.linspace(-500, -100, 98)], {"draw": cost}),
    "a dip that passes": (np.r_[RISING[:60], FLAT[:10], RISING[70:]], {}),
    "annealed": (RISING, {"others": {KL: 0.005 * ANNEALED**2, "learning_rate": 3e-4 * ANNEALED}}),
    "a slow start": (FLAT[:30], {}),
    "one step for each rollout": (FLAT[:30], {"others": {KL: 0}}),
    "learnt between two of few reports": (
        np.r_[20, np.full(8, 400)],
        {"others": {KL: np.r_[0.3, [0.01] * 8]}},
    ),
    "three reports": (FLAT[:3], {"others": TINY_STEPS}),
    "always clipped": (RISING, {"others": LARGE_GRADIENTS}),
    "bang-bang control": (RISING, {"others": actions(np.linspace(1, 9, 100))}),
    "evaluation at its best at once": (RISING, {"others": {EVAL: 500}}),
    "evaluation on another scale": (RISING, {"others": {EVAL: RISING / 400}}),
    "values that are not finite": (np.where(np.arange(100) % 7, RISING, np.nan), {"others": {KL: np.inf}}),
    "learnt in the first thousandth": (np.r_[RISING[:50:10], np.full(5000, 400)], {"episodes": 4}),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_run_gives_no_finding(case):
    levels, options = HEALTHY[case]
    for luck in range(1 if len(levels) > 100 else 5):
        assert names(records_of(levels, **options, luck=luck), max_grad_norm=0.5) == []


BOUNDED = {"rollout_batch/action/p0": -1, "rollout_batch/action/p100": 1}
FAULTY = {
    "flat": (FLAT, {}, "never_learnt"),
    "flat, with returns alone": (FLAT, {"others": {}}, "never_learnt"),
    "flat, from a new policy": (-FLAT, {"draw": normal, "others": {ENTROPY: 1.42}}, "never_learnt"),
    "falling": (-RISING, {"draw": cost, "others": {"episode/length/mean": 200}}, "never_learnt"),
    "collapsing": (COLLAPSING, {}, "collapsed"),
    "from 500 down to 200": (
        np.interp(np.arange(100), [0, 40, 60, 80], [20, 500, 500, 200]),
        {},
        "collapsed",
    ),
    "mostly NaN": (np.r_[FLAT[:3], np.full(97, np.nan)], {}, "return_not_finite"),
    "slow": (np.linspace(20, 45, 100), {"others": TINY_STEPS}, "learning_rate_too_low"),
    "still": (FLAT[:20], {"others": {"learning_rate": 1e-6}}, "learning_rate_too_low never_learnt"),
    "still, with two rates": (
        FLAT[:20],
        {"others": {"learning_rate/actor": 1e-6, "learning_rate/critic": 1e-5}},
        "learning_rate_too_low never_learnt",
    ),
    "wild": (RISING, {"others": {KL: 0.9}}, "learning_rate_too_high"),
    "wrecked at once": (
        FLAT,
        {"others": {KL: np.r_[5, np.zeros(99)]}},
        "learning_rate_too_high never_learnt",
    ),
    "unscaled": (FLAT, {"others": LARGE_GRADIENTS}, "critic_swamps_actor every_step_clipped never_learnt"),
    "clipped actions": (FLAT, {"others": actions(np.linspace(1, 9, 100))}, "actions_at_bounds never_learnt"),
    "squashed actions": (
        FLAT,
        {"others": actions(np.linspace(0.6, 0.99, 100), **BOUNDED)},
        "actions_at_bounds never_learnt",
    ),
    "no reward": (
        np.zeros(100),
        {"draw": exact, "others": {ENTROPY: ANNEALED**8}},
        "exploration_ended never_learnt",
    ),
    "stale evaluation": (RISING, {"others": {EVAL: 20, "eval/episode/return/std": 9}}, "evaluation_flat"),
}


@pytest.mark.parametrize("case", FAULTY)
def test_a_fault_is_named_with_its_cause_first(case):
    levels, options, expected = FAULTY[case]
    cause, *effects = findings = diagnosed(records_of(levels, **options), max_grad_norm=0.5).findings
    assert [finding.name for finding in findings] == expected.split()
    assert [finding.follows_from for finding in findings] == [None] + [cause.name] * len(effects)


def test_a_collapse_has_its_step_and_what_moved_first():
    index = np.arange(100)
    others = {KL: np.where(index == 59, 0.08, 0.005), "losses/critic/mean": np.where(index >= 56, 30, 1)}
    (finding,) = diagnosed(records_of(COLLAPSING, others)).findings
    assert finding.step == pytest.approx(61 * STEPS_A_REPORT, abs=STEPS_A_REPORT)
    assert f"the critic's loss, from 1 to 30 at step {57 * STEPS_A_REPORT:,}" in finding.message


def test_one_seed_that_differs_is_named_and_a_slower_one_is_not():
    findings = diagnosed(seeds_of(RISING, FLAT, RISING, RISING)).findings
    assert [(each.name, each.seeds) for each in findings] == [("never_learnt", (1,)), ("seed_differs", (1,))]
    assert names(seeds_of(RISING, RISING, RISING * 0.6, RISING)) == []
    assert [each.seeds for each in diagnosed(seeds_of(FLAT, FLAT)).findings] == [(0, 1)]


def test_a_bug_is_blamed_instead_of_a_setting_and_a_symptom_is_not():
    records = records_of(FLAT, {KL: 0.9})
    records[0].alarms.append(Alarm("kl_spike", ""))
    assert names(records) == ["learning_rate_too_high", "kl_spike", "never_learnt"]
    records[3].alarms.append(Alarm("first_ratio_error", ""))
    assert names(records) == ["first_ratio_error", "kl_spike", "never_learnt"]
    assert diagnosed(records).findings[-1].follows_from == "first_ratio_error"


def test_what_cannot_be_told_is_listed_with_what_is_wanting():
    later_part = diagnosed(records_of(FLAT, TINY_STEPS)[40:])
    assert later_part.findings == []
    assert later_part.not_judged["never_learnt"] == "the records from before the resume"
    assert diagnosed(records_of(RISING, {})).not_judged["every_step_clipped"] == "grad_norm/mean (GRAD_NORM)"
    assert diagnosed([Record(1, {"loss": 1.0})]).not_judged["collapsed"] == "episode/return/mean (EPISODES)"


def test_checks_are_grouped_and_the_latest_of_each_seed_stands():
    wanted = "rollout.value, rollout.advantage"
    first = [CheckState("gae", "undecided", "no episode ended"), CheckState("keys", "passed")]
    records = [
        Record(
            1,
            num_runs=2,
            checks=[*first, CheckState("a", "not run", wanted), CheckState("b", "not run", wanted)],
        ),
        Record(1, run=1, num_runs=2, checks=[CheckState("keys", "undecided", "too few draws")]),
        Record(
            2,
            num_runs=2,
            checks=[CheckState("gae", "passed", "γ = 0.99")],
            alarms=[Alarm("own", "\x1b[2Jgone")],
        ),
    ]
    text = as_text(diagnosed(records))
    assert "\nInferred: γ = 0.99\n" in text
    assert (
        f"Checks undecided:\n  keys (too few draws)\nChecks not run:\n  a, b for want of {wanted}\n" in text
    )
    assert "Alarm own at step 2 in seed 0: \\x1b[2Jgone" in text


DEPARTURE = StageState("targets", "departs", "The target is 3.")
STAGES = [
    StageState("rollout", "not judged", "pass obs"),
    StageState("advantages", "matches", "GAE"),
    DEPARTURE,
]


def with_stages(levels):
    records = records_of(levels)
    records[0].stages += [*STAGES, StageState("ratio", "departs", "It is 2.")]
    records[9].stages.append(StageState("advantages", "not judged", "too few steps"))
    return diagnosed(records)


def test_a_departure_is_only_shown_while_the_run_learns():
    diagnosis = with_stages(RISING)
    assert (diagnosis.findings, diagnosis.likely_cause) == ([], None)
    assert json.loads(as_json([diagnosis]))["stages"][:3] == [vars(stage) for stage in STAGES]
    text = as_text(diagnosis)
    assert "nothing was found" not in text
    assert "  advantages matches: GAE\n  targets departs: The target is 3.\n" in text
    assert "Stages not judged:\n  rollout (pass obs)\n" in text


def test_the_first_departure_is_the_likely_cause_of_a_run_that_fails():
    diagnosis = with_stages(FLAT)
    cause, effect = diagnosis.findings
    assert diagnosis.likely_cause == cause.name == effect.follows_from == "stage_departs"
    assert cause.message.endswith("is targets. The target is 3.")


def test_a_run_from_before_the_stages_has_none_judged():
    diagnosis = diagnosed([Record(1, checks=[CheckState("advantage_mismatch", "passed")])])
    assert [stage.status for stage in diagnosis.stages] == ["not judged"] * 9
    assert "passed" not in as_text(diagnosis)


def test_a_tiny_rate_is_quoted_as_it_was_set_and_leads_its_symptoms():
    records = records_of(FLAT, {KL: 1e-9, "learning_rate": 1e-6 * ANNEALED})
    records[20].alarms.append(Alarm("critic_explains_nothing", ""))
    cause, symptom, _ = diagnosed(records).findings
    assert "learning rate of 1e-06" in cause.message
    assert cause.message.endswith("Try a learning rate near 0.0003.")
    assert symptom.follows_from == cause.name == "learning_rate_too_low"


def test_without_the_rate_the_advice_follows_from_the_size_of_the_steps():
    assert "about 1,000 times higher" in diagnosed(records_of(FLAT, {KL: 5e-9})).findings[0].message


def test_values_that_overflow_still_give_strict_json():
    records = [Record(step, {"episode/return/mean": (-1) ** step * 1e308}) for step in range(1, 300)]
    assert json.loads(as_json([diagnosed(records)]), parse_constant=pytest.fail)["findings"] == []


def test_a_long_history_stays_small_and_keeps_its_means_and_extremes():
    history = history_of(
        Record(step, {"episode/return/mean": step, "episode/return/max": step}) for step in range(1, 20_001)
    ).groups[""]
    assert len(msgspec.json.encode(history)) < 20_000
    steps, means = history.seeds[0].curve("episode/return/mean")
    assert means == pytest.approx((np.r_[0, steps[:-1]] + 1 + steps) / 2)
    assert history.seeds[0].curve("episode/return/max").values.tolist() == steps.tolist()
    assert (steps[:3].tolist(), steps[-1]) == ([1, 2, 3], 20_000)
