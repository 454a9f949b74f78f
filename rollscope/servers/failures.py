"""Tell a rollout that failed from one that scored 0, by our own `error` and by NeMo Gym's flags."""

from rollscope.datasets.read.rows import Row

_CLASS, _NO_PERSIST, _TERMINAL = FLAGS = "_ng_failure_class", "_ng_no_persist", "_ng_failure_terminal"
_DETAILS = "_ng_failure_judge_error", "error_message"


def cause_of_failure(answer: Row, task: Row) -> str | None:
    """Say why a rollout failed, even if its reward is 0. A task's own `error` column is no failure."""
    error = answer.get("error") if answer.get("error") != task.get("error") else None
    if not _is_flagged(answer):
        return str(error) if error else None
    causes = [answer.get(_CLASS), error, *map(answer.get, _DETAILS)]
    return ": ".join(str(cause) for cause in causes if cause) or f"the agent set {_NO_PERSIST}"


def has_failed(row: Row) -> bool:
    return _is_flagged(row) or (row.get("reward") is None and bool(row.get("error")))


def is_kept(row: Row) -> bool:
    return not row.get(_NO_PERSIST)


def is_final(row: Row) -> bool:
    """Say whether a failure is one that the agent says never to try again."""
    return is_kept(row) and bool(row.get(_TERMINAL))


def _is_flagged(row: Row) -> bool:
    return bool(row.get(_CLASS) or row.get(_NO_PERSIST))
