"""Diagnose language-model RL from its groups of rollouts: GRPO and its relatives."""
