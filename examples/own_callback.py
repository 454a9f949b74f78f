"""A callback of one's own: measured inside jit, and acted upon on the host."""

import os

from rollscope import Callback, MetricsCallback, PPOConfig, Trainer
from rollscope.envs import make


class Saturation(Callback):
    """How often the policy asks for more torque than the motor has."""

    needs = ("rollout.action",)

    def measure(self, signals):
        return {"action/saturated": abs(signals.rollout.action) > 2}

    def on_report(self, record, reporter):
        if record.scalars["action/saturated"] > 0.9:
            reporter.stop("the actions are saturated")


config = PPOConfig(total_steps=int(os.environ.get("TOTAL_STEPS", 200_000)))
result = Trainer(make("pendulum"), config, callbacks=[MetricsCallback(), Saturation()]).fit()

print(f"Saturated actions: {result.scalars['action/saturated']:.1%}")
