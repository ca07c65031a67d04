"""Keeps two runs out of one folder, where they would do the same work twice."""

import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from upath import UPath

from hoi_core.errors import InputError

log = logging.getLogger(__name__)
BEAT_SECONDS, BEATS_MISSED = 5.0, 4


def lease(path: UPath, refusal: str) -> AbstractContextManager[object]:
    """An exclusive lock for `with`. A killed holder loses it: a file lock at once, a store's heartbeat in seconds."""
    if not isinstance(path, Path):
        return _heartbeat_lease(path, refusal)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(path).acquire(timeout=0)
    except Timeout:
        raise InputError(refusal) from None


@contextmanager
def _heartbeat_lease(path: UPath, refusal: str) -> Iterator[None]:
    holder, ended = uuid.uuid4().hex, threading.Event()

    def read() -> str | None:
        with suppress(FileNotFoundError):
            return str(path.fs.cat_file(path.path).decode())
        return None

    def beat() -> None:
        while not ended.wait(BEAT_SECONDS):
            try:
                path.write_text(f"{holder} {time.time()}")
            except Exception as error:  # the work itself will say if the store stays down
                log.warning("cannot renew %s: %s", path, error)

    if seen := read():  # take over only if its holder has stopped beating
        for _ in range(BEATS_MISSED):
            time.sleep(BEAT_SECONDS)
            if read() not in (seen, None):
                raise InputError(refusal)
    path.write_text(holder)
    time.sleep(BEAT_SECONDS / 5)  # of two that start together, the later writer wins
    if read() != holder:
        raise InputError(refusal)
    (heartbeat := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        heartbeat.join()
        path.unlink(missing_ok=True)
