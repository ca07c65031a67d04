"""Keeps an input's warnings in the cache: a worker's log is not the user's, and a rerun reads no input again."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from upath import UPath

from hoi_core.store import exists, read_json, write_json

VERSION = 1
_destination: ContextVar[tuple[UPath, str] | None] = ContextVar("destination", default=None)


class _Recorder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Stores a warning at once, so that it is there before the work that it is about."""
        if destination := _destination.get():
            known = stored_warnings(*destination)
            if record.getMessage() not in known:
                write_json(_path(*destination), {"version": VERSION, "warnings": [*known, record.getMessage()]})
        if logging.lastResort and not _has_other_handlers():  # Python prints a warning only if no handler takes it
            logging.lastResort.handle(record)


_RECORDER = _Recorder(logging.WARNING)


def _has_other_handlers() -> bool:
    return len(logging.getLogger("hoi_core").handlers) > 1 or logging.getLogger().hasHandlers()


@contextmanager
def recording_warnings(cache: UPath, key: str) -> Iterator[None]:
    """Stores the warnings that this thread logs within the block, under the cache key of what it makes."""
    logging.getLogger("hoi_core").addHandler(_RECORDER)
    token = _destination.set((cache, key))
    try:
        yield
    finally:
        _destination.reset(token)


def stored_warnings(cache: UPath, *keys: str | None) -> list[str]:
    paths = [path for key in keys if key and exists(path := _path(cache, key))]
    return list(dict.fromkeys(line for path in paths for line in read_json(path, "cache", VERSION)["warnings"]))


def _path(cache: UPath, key: str) -> UPath:
    return cache / "warnings" / f"{key}.json"
