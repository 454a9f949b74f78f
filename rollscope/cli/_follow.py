"""`rollscope profile --follow`."""

import time
from collections.abc import Sequence
from pathlib import Path

from rollscope.cli._datasets import delivery_to, tell
from rollscope.core.host.interrupts import Interrupts
from rollscope.core.records import Record
from rollscope.core.wording import format_cell, printable
from rollscope.datasets import ProfileConfig, RewardProfile
from rollscope.datasets.live.follow import Follower
from rollscope.datasets.profile.tracking import send_curves

_POLL_SECONDS = 0.5
_SHOWN = ("rollouts", "reward/mean", "pass@1", "no_signal_rate", "cut_off_rate")


def until_interrupted(
    paths: Sequence[str], tasks: str | None, config: ProfileConfig, logdir: Path | None, transcripts: int
) -> RewardProfile:
    """Print and log each step as it ends, and return the profile of all that was read."""
    follower, latest = Follower(paths, tasks, config), -1
    with delivery_to(logdir, config) as delivery, Interrupts() as interrupts:
        tell(f"Following {', '.join(paths)} (Ctrl-C stops)")
        while True:
            is_last = bool(interrupts.received)
            for latest, report in follower.poll(is_last=is_last):
                delivery.send(record := Record(latest).add(report))
                figures = ((name, record.scalars.get(f"profile/{name}")) for name in _SHOWN)
                tell(
                    f"step {latest}: "
                    + ", ".join(f"{n} {format_cell(v)}" for n, v in figures if v is not None)
                )
            if is_last:
                break
            for remark in follower.remarks():
                tell(f"Note: {printable(remark)}")
            time.sleep(_POLL_SECONDS)
        profile = follower.profile()
        if logdir:
            send_curves(profile, delivery, after=latest, transcripts=transcripts)
    return profile
