"""The errors that the command reports without a traceback, and how any error is classified for retries."""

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
    """One file is missing, locked or archived. It is not damaged, so a rerun tries it again."""


class RunFailed(Exception):
    """The input was fine, but the work did not finish."""


class TaskError(Exception):
    """Why one task failed. Workers hand it back as a value, since other classes may not survive the way.

    Its `kind` is `retryable` (the store or the machine failed), `fatal` (every other task would fail too), or says
    what is wrong with the task's own input: `unreadable`, `bad input`, or `failed` for anything unexpected.
    """

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(kind, reason)
        self.kind, self.reason, self.retryable = kind, reason, kind == "retryable"
        self.position = 0  # of the stage that raised it, in its job's list

    def __str__(self) -> str:
        return self.reason

    @classmethod
    def of(cls, error: Exception) -> "TaskError":
        if isinstance(error, TaskError):
            return TaskError(error.kind, error.reason)
        if is_systemic(error):
            return cls("fatal" if isinstance(error, InputError) else "retryable", reason_of(error))
        if isinstance(error, InputError):
            return cls("unreadable" if isinstance(error, UnreadableFile) else "bad input", reason_of(error))
        return cls("failed", reason_of(error))


def is_systemic(error: Exception) -> bool:
    """Whether a model, the GPU or the store is at fault, and not the item at hand."""
    kind = type(error)
    is_of_the_store = kind.__module__.partition(".")[0] in STORE_CLIENTS
    return (
        isinstance(error, ModelError | FormatError | OSError | MemoryError)
        or is_of_the_store
        or kind.__name__ in OF_A_GPU
    )


def reason_of(error: Exception) -> str:
    is_ours = isinstance(error, InputError | RunFailed | TaskError | FloatingPointError)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"


def last_line(error: BaseException) -> str:
    """The cause of an error from Ray, whose message is a worker's traceback."""
    return (str(error).strip() or repr(error)).splitlines()[-1].strip()


@contextmanager
def reading_input() -> Iterator[None]:
    """Raises `UnreadableFile` for one file that cannot be opened, and lets the errors of a failing store pass."""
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
    """Formats pydantic's report as one line: `a.b: unknown field; c: input should be ...`."""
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
