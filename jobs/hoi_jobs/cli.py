"""The `hoi` command: its output and exit status. Nothing heavy is imported until the arguments have parsed."""

import json
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from hoi_jobs.parser import UsageError, build_parser

if TYPE_CHECKING:
    from hoi_jobs.api import Result

DONE, FAILED, WRONG_INPUT, SOME_ITEMS_FAILED, INTERRUPTED = 0, 1, 2, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    try:
        arguments = vars(build_parser().parse_args(words))
    except UsageError as error:
        return _end("--json" in words, WRONG_INPUT, error=str(error))
    command, as_json = arguments.pop("command"), arguments.pop("json", False)
    if command == "serve":
        say = partial(print, file=sys.stdout, flush=True)
        arguments["on_ready"] = lambda url: say(json.dumps({"url": url}) if as_json else url)
    on_term = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial files are removed
    try:
        status, result, cause = _run(command, arguments)
    except KeyboardInterrupt:
        status, result, cause = INTERRUPTED, None, "interrupted; run it again to resume"
    except Exception as error:
        _end(as_json, FAILED, error=f"hoi {command}: {error!r}")
        raise
    finally:
        signal.signal(signal.SIGTERM, on_term)
    return _end(as_json, status, result, cause and f"hoi {command}: {cause}")


def _run(command: str, arguments: dict[str, Any]) -> tuple[int, "Result | None", str | None]:
    from hoi_core.errors import is_systemic
    from hoi_jobs import api

    try:
        with api.show_progress(), redirect_stdout(sys.stderr):  # what a library prints is no result
            result = getattr(api, command)(**arguments)
    except api.InputError as error:
        return WRONG_INPUT, None, " ".join(str(error).splitlines())
    except api.JobFailed as error:
        return FAILED, error.result, str(error)
    except Exception as error:
        if not (isinstance(error, api.RunFailed | FloatingPointError) or is_systemic(error)):
            raise
        return FAILED, None, str(error) or repr(error)
    return SOME_ITEMS_FAILED if result and result.some_items_failed else DONE, result, None


def _end(as_json: bool, status: int, result: "Result | None" = None, error: str | None = None) -> int:
    if as_json:
        print(json.dumps({"status": status, "error": error} | (asdict(result) if result else {})), flush=True)
    elif result:
        print(*result.lines(), sep="\n", flush=True)
    if error:
        print(error, file=sys.stderr)
    return status
