"""On the host: from a report's evidence to its alarms, causes first, and the state of each check."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from rollscope.callbacks.health.audits.audit import Verdict, undecided
from rollscope.callbacks.health.audits.ledger import Showing, verdict_of
from rollscope.callbacks.health.catalogue import AUDITS, CHECKS
from rollscope.callbacks.health.evidence import Evidence, Outlook
from rollscope.core.callback import PLACES
from rollscope.core.records import Alarm, CheckState
from rollscope.core.signals.algorithms import could_give
from rollscope.diagnosis.alarms import AlarmName, causes_first
from rollscope.diagnosis.config import HealthConfig


def alarms_and_states(
    evidence: Mapping[str, Evidence],
    showings: Mapping[str, Showing],
    outlooks: Collection[Outlook],
    config: HealthConfig,
) -> list[Alarm | CheckState]:
    messages = _messages_of_checks(evidence, config)
    flags = [outlook.flags for outlook in outlooks if outlook.flags is not None]
    is_due = any(showing.is_new for showing in showings.values()) or any(each[0] for each in flags)
    if not (messages or is_due):
        return []

    given = {path for outlook in outlooks for path in outlook.given}
    if "rollout.value_target" in given:  # from which the advantage follows
        given.add("rollout.advantage")
    verdicts = _verdicts(showings, Showing.AFTER, given, config)
    failures = {alarm: verdict.words for alarm, verdict in verdicts.items() if verdict.status == "failed"}
    if failures:
        earlier = _verdicts(showings, Showing.BEFORE, given, config)
        messages |= {alarm: words for alarm, words in failures.items() if earlier[alarm].status != "failed"}
    standing = {
        check.alarm for each in flags for check, stands in zip(CHECKS, each[1:], strict=True) if stands
    }
    alarms = causes_first(messages, standing | failures.keys())
    return [*alarms, *(_states(verdicts, given, config) if is_due else ())]


def _messages_of_checks(evidence: Mapping[str, Evidence], config: HealthConfig) -> dict[AlarmName, str]:
    findings = defaultdict(list)
    for place in filter(evidence.__contains__, PLACES):
        for slot, finding in evidence[place].findings(place):
            findings[slot].append(finding)
    return {CHECKS[slot].alarm: CHECKS[slot].explain(found, config) for slot, found in findings.items()}


def _verdicts(
    showings: Mapping[str, Showing], row: int, given: set[str], config: HealthConfig
) -> dict[AlarmName, Verdict]:
    shown = {name: showing.sums(row) for name, showing in showings.items()}
    return {
        audit.alarm: verdict_of(audit, shown)
        or undecided(
            "a value was not finite" if audit.measures[0].name in shown else "the shapes do not suit it"
        )
        for audit in AUDITS
        if audit.alarm not in config.ignore and given.issuperset(audit.needs)
    }


def _states(
    verdicts: Mapping[AlarmName, Verdict], given: set[str], config: HealthConfig
) -> Iterator[CheckState]:
    for alarm, (status, words) in verdicts.items():
        yield CheckState(alarm, status, "" if status == "failed" else words)
    lacking = defaultdict(list)
    for each in (*CHECKS, *AUDITS):
        lacking[each.alarm].append([path for path in each.needs if path not in given])
    for alarm, ways in lacking.items():
        fewest = min(ways, key=len)
        applies = all(could_give(path, given.__contains__) for path in fewest)
        if fewest and applies and alarm not in config.ignore:
            yield CheckState(alarm, "not run", ", ".join(fewest))
