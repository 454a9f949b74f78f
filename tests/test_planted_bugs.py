"""The quick part of `benchmarks.diagnosis`: one seed of a real PPO loop, with each bug and without."""

import os
from unittest.mock import patch

import pytest

with patch.dict(os.environ):  # the benchmarks silence wandb and turn the compilation cache off
    from benchmarks.diagnosis.cases import BUGS
    from benchmarks.diagnosis.runs import alarms_in, departures_in, names, records_of

pytestmark = pytest.mark.usefixtures("optimised")


def unnamed(env, bugs):
    found = {name: alarms_in(records_of(env, name)) for name in bugs}
    return {
        name: [alarm for _, alarm in alarms]
        for name, alarms in found.items()
        if not (names(BUGS[name], alarms) and alarms[0][1].name == BUGS[name].alarm)
    }


def loud(env, *cases):
    runs = {case: records_of(env, *case.split()) for case in cases}
    return {case: found for case, run in runs.items() if (found := alarms_in(run) + departures_in(run))}


@pytest.mark.heavy
def test_each_bug_is_named_first_with_discrete_actions_and_healthy_runs_are_silent():
    assert unnamed("pole", [name for name, bug in BUGS.items() if "pole" in bug.envs]) == {}
    assert not loud(
        "pole",
        "plain",
        "frozen_layers bfloat16",
        "lagging_critic learning_in_tf32",
        "bootstrap_in_reward actions_a_step_late",
        "normalised_rewards_logged clipped_value_loss",
        "truncation_folded huber_value_loss raw_advantages",
        "normalised_input objective_logged weight_penalty",
        "normalised_advantages_logged warm_up one_constant_dimension",
    )


@pytest.mark.slow
def test_a_key_that_steps_share_is_not_blamed_on_envs_that_agree_by_chance():
    ((_, alarm),) = alarms_in(records_of("pole", "one_key_for_all_steps", seed=70))
    assert alarm.message.startswith("The actions of successive steps agree")


@pytest.mark.slow
def test_each_bug_is_named_first_with_continuous_actions_and_healthy_runs_are_silent():
    bugs = [name for name, bug in BUGS.items() if "puck" in bug.envs]
    assert unnamed("puck", bugs) == {}
    assert not loud(
        "puck",
        "plain",
        "bfloat16",
        "learning_in_bfloat16",
        "clipped_rewards truncation_folded_when_logged",
        "squashed_actions bold_first_policy",
        "truncation_folded bootstrap_in_reward",
        "normalised_rewards lambda_of_one",
    )


@pytest.mark.slow
def test_a_sparse_reward_that_gets_solved_behind_masks_is_silent():
    assert not loud("maze", "plain", "infinite_masks", "frozen_layers", "no_entropy_bonus")
    solved = records_of("maze", "no_entropy_bonus")[-1]
    assert solved.scalars["episode/return/mean"] == 1


@pytest.mark.slow
def test_a_relu_critic_may_leave_most_units_dormant_while_the_return_is_up():
    records = records_of(
        "puck", "bold_first_policy", "relu", "one_constant_dimension", seed=2032, updates=200
    )
    assert alarms_in(records) == []


@pytest.mark.slow
def test_a_critic_that_fits_a_solved_task_exactly_raises_no_alarm():
    records = records_of("maze", "relu", seed=1024, updates=200)
    assert (records[-1].scalars["episode/return/mean"], alarms_in(records)) == (1, [])
