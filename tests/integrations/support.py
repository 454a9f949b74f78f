"""What the tests of all integrations check in the same way."""

import os
import subprocess
import sys
from fnmatch import filter as matching
from pathlib import Path

from rollscope import Level
from rollscope.loggers import MemoryLogger

ROOT = Path(__file__).parents[2]

# Keys that a flag gives in full. HEALTH logs no keys: each loop's tests plant a fault for it.
KEYS = {
    Level.LOSSES: ["losses/actor/mean", "losses/critic/mean", "losses/critic/std", "learning_rate"],
    Level.ACTOR_EXTRA: ["loglikelihood/mean", "policy/entropy/mean", "policy/first_ratio_error"],
    Level.CRITIC_EXTRA: ["losses/predicted_value/mean", "losses/critic_R^2/mean", "critic/bias"],
    Level.ROLLOUT_STATS: ["rollout_batch/reward/mean", "rollout_batch/action/std", "rollout_batch/done_rate"],
    Level.ROLLOUT_OBS: ["rollout_batch/obs*/mean"],
    Level.ENV_METRICS: ["env*", "env/*"],
    Level.NETWORK_METRICS: ["net/*"],
    Level.GRAD_NORM: ["grad_norm/mean"],
    Level.WEIGHTS: ["weights/mean", "weights/std"],
    Level.LAYERS: ["layers/*/weight_norm", "layers/*/update_ratio"],
    Level.EPISODES: ["episode/count", "episode/total", "episode/return/max", "episode/truncated_rate"],
    Level.THROUGHPUT: ["throughput/train_sps", "throughput/compile_seconds"],
}


class Memory(MemoryLogger):
    info = None
    closed = False

    def start(self, info):
        super().start(info)
        self.info, self.closed = info, False

    def close(self):
        self.closed = True

    def having(self, key):
        return [record for record in self.records if key in record.scalars]

    def steps(self, key):
        return [record.step for record in self.having(key)]

    def values(self, key):
        return [record.scalars[key] for record in self.having(key)]

    @property
    def keys(self):
        return {key for record in self.records for key in record.scalars}

    @property
    def alarms(self):
        return [alarm for record in self.records for alarm in record.alarms]


def assert_notice_is_true(coverage, memory):
    """A run at ALL gave of each flag what the notice and the docs say: all, part or nothing."""
    found, promised = {}, {}
    for flag, patterns in KEYS.items():
        present = [bool(matching(memory.keys, pattern)) for pattern in patterns]
        found[flag.name] = "yes" if all(present) else "part" if any(present) else "no"
        promised[flag.name] = "no" if flag in coverage.lacks else "part" if flag in coverage.partly else "yes"
    assert found == promised


def assert_example_runs(name, folder, total_steps):
    script = ROOT / "examples" / "integrations" / name
    env = os.environ | {"TOTAL_STEPS": str(total_steps)}
    done = subprocess.run([sys.executable, script], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    events = b"".join(path.read_bytes() for path in folder.glob("runs/**/events.out.*"))
    for key in (b"episode/return/mean", b"losses/actor/mean", b"weights/std"):
        assert key in events
