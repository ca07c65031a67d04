"""Errors that the command reports without a traceback."""

from pydantic import ValidationError


class InputError(Exception):
    """Wrong usage or input. The message is one line that names the cause."""


class ModelError(InputError):
    """A model cannot be loaded. That is no fault of the clip at hand, and would befall every other too."""


class FormatError(InputError):
    """A file that we stored is damaged, or from a later release."""


class RunFailed(Exception):
    """The input was fine, but the work did not finish."""


def explain(error: ValidationError) -> str:
    """Pydantic's report as one line: `a.b: unknown field; c: input should be ...`."""
    problems = []
    for problem in error.errors():
        field = ".".join(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            reason = "unknown field"
        elif isinstance(problem["input"], str | int | float):
            reason += f" (got {problem['input']!r})"
        problems.append(f"{field}: {reason}" if field else reason)
    return "; ".join(problems)
