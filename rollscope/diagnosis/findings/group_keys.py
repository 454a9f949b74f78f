"""The figures of groups that findings read, under whichever prefix a run logged them."""

import math
import re
from collections.abc import Mapping

from rollscope.core.records import Record

GROUPS = "groups/"
"""In a history, this stands for the run's own prefix."""

REWARD = GROUPS + "reward"
PASS_RATE = GROUPS + "pass_rate/mean"
COMPONENT = GROUPS + "component/"
NO_SIGNAL = GROUPS + "no_signal_rate"
SHAPING_ONLY = GROUPS + "shaping_only_rate"
LENGTH = GROUPS + "avg_output_tokens"
LENGTH_CORRELATION = GROUPS + "length_correlation"
CUT_OFF = GROUPS + "cut_off_rate"
SEE = "See: "
"""At the end of a message, this comes before the command that shows its rollouts."""

EXAMPLE_COLUMNS = ("finding", "example")

ACCURACY = re.compile(r"(\w+_)?(acc|accuracy|correct|correctness)(_answer)?(_reward\w*)?", re.IGNORECASE)
"""The names of components that say whether an answer is right."""

_MARK = "verdict/mixed"
_READ = (f"{REWARD}/mean", PASS_RATE, COMPONENT, NO_SIGNAL, SHAPING_ONLY, LENGTH, LENGTH_CORRELATION, CUT_OFF)


def watched(scalars: Mapping[str, float]) -> dict[str, float]:
    """Pick the finite figures of a step's groups from a record, if it has any."""
    prefixes = (key.removesuffix(_MARK) for key in scalars if key.endswith(_MARK))
    if (prefix := next((each for each in prefixes if f"{each}rollouts" in scalars), None)) is None:
        return {}
    named = (
        (GROUPS + key.removeprefix(prefix), value) for key, value in scalars.items() if key.startswith(prefix)
    )
    return {key: value for key, value in named if key.startswith(_READ) and math.isfinite(value)}


def examples_in(record: Record) -> dict[str, str]:
    """Read which group shows each finding, if the record says."""
    tables = (table for table in record.tables.values() if table.columns == EXAMPLE_COLUMNS)
    return {str(row[0]): str(row[1]) for table in tables for row in table.rows}
