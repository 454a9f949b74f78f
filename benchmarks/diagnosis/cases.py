"""The switches of the loop: each bug with the alarm that should come first, and the healthy variations."""

from typing import NamedTuple


class Bug(NamedTuple):
    """`words` are those of the message that tell this cause from the alarm's others."""

    alarm: str
    words: str = ""
    envs: tuple[str, ...] = ("pole", "puck")


PUCK = ("puck",)

BUGS = {
    "ends_ignored": Bug("advantage_mismatch", "ignore the ends"),
    "mask_a_step_late": Bug("advantage_mismatch", "a step late"),
    "mask_a_step_early": Bug("advantage_mismatch", "a step early"),
    "bootstrap_from_reset": Bug("advantage_mismatch", "reset state"),
    "terminal_not_masked": Bug("advantage_mismatch", "reset state"),
    "trace_crosses_ends": Bug("advantage_mismatch", "leak"),
    "no_last_bootstrap": Bug("advantage_mismatch", "last step"),
    "bootstrap_from_same_state": Bug("advantage_mismatch", "same state"),
    "scanned_forwards": Bug("advantage_mismatch", "forwards"),
    "scanned_along_envs": Bug("advantage_mismatch", "env axis"),
    "rewards_a_step_late": Bug("advantage_mismatch", "step before", PUCK),  # the pole's are all alike
    "rewards_a_step_early": Bug("advantage_mismatch", "step after", PUCK),
    "advantage_negated": Bug("advantage_mismatch", "wrong sign"),
    "time_limit_as_terminal": Bug("time_limit_as_terminal"),
    "targets_from_normalised": Bug("value_target_mismatch", "normalised"),
    "targets_without_value": Bug("value_target_mismatch", "advantages alone"),
    "actor_sign": Bug("actor_loss_mismatch", "sign"),
    "total_loss_sign": Bug("actor_loss_mismatch", "sign"),
    "actor_takes_maximum": Bug("actor_loss_mismatch", "maximum"),
    "actor_broadcast": Bug("actor_loss_mismatch", "broadcast"),
    "advantages_shuffled_apart": Bug("actor_loss_mismatch", "other samples"),
    "flattened_in_another_order": Bug("actor_loss_mismatch", "other samples"),
    "entropy_penalty": Bug("entropy_sign"),
    "critic_broadcast": Bug("critic_loss_mismatch"),
    "one_key_for_all_envs": Bug("random_key_reused", "neighbouring envs"),
    "one_key_for_all_devices": Bug("random_key_reused", "device"),
    "one_key_for_all_steps": Bug("random_key_reused", "successive steps"),
    "one_key_for_all_updates": Bug("random_key_reused", "successive updates"),
    "log_prob_of_clipped_action": Bug("log_prob_mismatch", "clipped", PUCK),
    "log_prob_averaged": Bug("log_prob_mismatch", "summed", PUCK),
    "actions_not_sampled": Bug("log_prob_mismatch", "not sampled", PUCK),
    "no_reset": Bug("env_never_resets"),
    "env_gets_a_second_sample": Bug("action_ignored", "none of"),
    "env_gets_zeros": Bug("action_ignored", "none of"),
    "frozen_observation": Bug("observation_constant"),
    "one_huge_dimension": Bug("observation_scale"),
    "no_reward": Bug("reward_constant"),
    "updates_dropped": Bug("params_not_updated", "not changed"),
    "updates_subtracted": Bug("params_not_updated", "subtracted"),
    "params_not_carried": Bug("params_not_updated", "starts from the same"),
    "rate_annealed_by_minibatch": Bug("learning_rate", "zero"),
    "negative_rate": Bug("learning_rate", "negative"),
    "nan_reward": Bug("nonfinite", "reward of env 5"),
    "log_probs_a_step_late": Bug("first_ratio_error"),
    "huge_rate": Bug("kl_spike"),
    "huge_rewards": Bug("exploding_gradients"),
    "critic_cut_off": Bug("vanishing_gradients", "critic/"),
    "actor_cut_off": Bug("vanishing_gradients"),
    "dead_relus": Bug("dormant_units"),
    "ratio_inverted": Bug("ratio_mismatch"),
    "probabilities_as_logits": Bug("log_prob_mismatch", "as logits", ("pole",)),
    "gamma_and_lambda_swapped": Bug("config_mismatch"),
    "observation_kept_from_reset": Bug("observation_constant"),
    "optimiser_not_carried": Bug("optimiser_mismatch"),
}

HEALTHY = (
    "plain",
    "low_gamma",
    "gamma_of_one",
    "lambda_of_zero",
    "lambda_of_one",
    "raw_rewards",
    "clipped_rewards",
    "normalised_rewards",
    "normalised_rewards_logged",
    "truncation_folded",
    "truncation_folded_when_logged",
    "clipped_value_loss",
    "weighted_value_loss",
    "huber_value_loss",
    "raw_advantages",
    "normalised_advantages_logged",
    "objective_logged",
    "no_entropy_bonus",
    "weight_penalty",
    "annealed_rate",
    "warm_up",
    "low_rate",
    "frozen_layers",
    "lagging_critic",
    "relu",
    "bold_first_policy",
    "squashed_actions",
    "normalised_input",
    "one_constant_dimension",
    "infinite_masks",
    "bfloat16",
    "learning_in_tf32",
    "learning_in_bfloat16",
    "bootstrap_in_reward",
    "actions_a_step_late",
)

SWITCHES = (*BUGS, *HEALTHY)
