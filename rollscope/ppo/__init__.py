"""A PPO trainer on flax nnx and optax. `Trainer` and `PPOConfig` are exported by `rollscope` itself."""
