"""Takes the samples that a Monitor hands to the stages, so that tests can replay them in several ways."""

import warnings
from unittest.mock import patch

import jax

from rollscope import MetricsCallback, Monitor
from rollscope.diagnosis import memory
from rollscope.diagnosis.stages import Replay, replay

MONITOR = Monitor([MetricsCallback("health")])
INIT, OBSERVE, DRAIN = map(jax.jit, (MONITOR.init, MONITOR.observe, MONITOR.drain))


def samples_of(*updates):
    """Each update is a list of signals."""
    with warnings.catch_warnings(), patch.object(memory, "replay", return_value=Replay({}, [], {})) as spy:
        warnings.filterwarnings("ignore", "Not logged")
        state = INIT(**{name: first for signals in updates[0][::-1] for name, first in signals.items()})
        for update in updates:
            for signals in update:
                state = OBSERVE(state, **signals)
            state, packet = DRAIN(state)
            MONITOR.decode(packet)
    return [call.args[0][-1] for call in spy.call_args_list]


def replayed(samples, config=None, improved=None, **options):
    """Each alarm's first update and message, and each stage's last state."""
    alarms, standing = {}, None
    for count, sample in enumerate(samples, 1):
        found, stages, standing = replay(
            samples[:count], config=config or {}, improved=improved, memory=standing, **options
        )
        alarms = {name: (sample.update + 1, message) for name, message in found.items()} | alarms
    return alarms, {each.stage: each for each in stages}
