"""Errors that the command reports without a traceback, and whose fault an error is."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastapi.exceptions import RequestValidationError
    from pydantic import ValidationError

STORE_CLIENTS = ("botocore", "aiobotocore", "aiohttp", "gcsfs", "azure")  # their errors are no OSErrors
OF_A_GPU = ("OutOfMemoryError", "AcceleratorError")  # by name, so that workers without torch need not import it
OF_ONE_OBJECT = (None, "403", "AccessDenied", "InvalidObjectState")  # S3's refusals, but for those of the credentials
MOST_REASONS_PRINTED = 20


class InputError(Exception):
    """Wrong usage or input. The message is one line that names the cause."""


class ModelError(InputError):
    """A model cannot be loaded. That is no fault of the clip at hand, and would befall every other too."""


class FormatError(InputError):
    """A file that we stored is damaged, or from a later release."""


class UnreadableFile(InputError):
    """One file is missing, locked or archived. It is not damaged, and another try may go better."""


class RunFailed(Exception):
    """The input was fine, but the work did not finish."""


def is_systemic(error: Exception) -> bool:
    """A broken model, GPU or store fails fast. Blamed on the item at hand, it would take most of the queue."""
    kind = type(error)
    is_of_the_store = kind.__module__.partition(".")[0] in STORE_CLIENTS
    return (
        isinstance(error, ModelError | FormatError | OSError | MemoryError)
        or is_of_the_store
        or kind.__name__ in OF_A_GPU
    )


def reason_of(error: Exception) -> str:
    is_ours = isinstance(error, InputError | RunFailed | FloatingPointError)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"


def last_line(error: BaseException) -> str:
    """Ray's errors hold a worker's traceback, and end with its cause."""
    return (str(error).strip() or repr(error)).splitlines()[-1].strip()


@contextmanager
def reading_input() -> Iterator[None]:
    """Tells one file that cannot be opened from a store that is down."""
    try:
        yield
    except InputError as error:
        raise UnreadableFile(str(error)) from error
    except OSError as error:
        code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
        is_refused = isinstance(error, PermissionError) and code in OF_ONE_OBJECT
        if not is_refused and error.errno not in (errno.ELOOP, errno.ENAMETOOLONG):
            raise
        raise UnreadableFile(f"it cannot be read: {error}") from error


def explain(error: "ValidationError | RequestValidationError") -> str:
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
