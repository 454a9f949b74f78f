"""pydantic's errors, worded for the command line."""

from pydantic_core import ErrorDetails, ValidationError


def explained(error: BaseException) -> str:
    """Put an error in one line, in our own words if pydantic raised or caused it."""
    for candidate in (error, error.__cause__):
        if isinstance(candidate, ValidationError):
            return "; ".join(map(_problem, candidate.errors()))
    return str(error)


def _problem(problem: ErrorDetails) -> str:
    name = ".".join(part for part in problem["loc"] if isinstance(part, str))
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        return f"there is no setting {name!r}"
    return f"{name} is {problem['input']!r}: {message}" if name else message
