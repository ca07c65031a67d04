"""Keeps two runs out of one folder, where they would repeat, replace or delete each other's work."""

import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from upath import UPath

from hoi_core.errors import InputError, RunFailed
from hoi_core.progress import interruptible

log = logging.getLogger(__name__)
BEAT_SECONDS, BEATS_MISSED = 5.0, 4
PRECONDITION_FAILED = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


class Lease:
    """A lease that cannot be lost, as a file lock is."""

    def check(self) -> None:
        """Raises unless the lease is still held. Call it before deleting or committing anything."""

    def raise_if_lost(self) -> None:
        """Raises if the lease is known to be lost, without asking the store."""


@contextmanager
def lease(path: UPath, refusal: str) -> Iterator[Lease]:
    """An exclusive lock. A killed holder loses it: a file lock at once, a store's heartbeat in seconds.

    A holder that has lost it is stopped in its `progress` loops, and by `check`.
    """
    if isinstance(path, Path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(path).acquire(timeout=0)
        except Timeout:
            raise InputError(refusal) from None
        with held:
            yield Lease()
        return
    heartbeat = HeartbeatLease(path, refusal)
    try:
        with interruptible(heartbeat.raise_if_lost):
            yield heartbeat
    finally:
        heartbeat.release()


class HeartbeatLease(Lease):
    """A file on an object store that its holder keeps rewriting: by compare-and-swap on S3, else reading back."""

    def __init__(self, path: UPath, refusal: str) -> None:
        self._path, self._holder = path, uuid.uuid4().hex
        self._lock, self._released, self._is_lost = threading.Lock(), threading.Event(), False
        seen = self._read()
        for _ in range(BEATS_MISSED):
            if seen is None:
                break
            time.sleep(BEAT_SECONDS)  # take over only if its holder has stopped beating
            if (now := self._read()) not in (seen, None):
                raise InputError(refusal)
            seen = now
        is_written = self._write(replacing=seen)
        time.sleep(BEAT_SECONDS / 5)  # without conditional writes, the later of two that start together wins
        if not (is_written and self._is_ours(self._read())):
            raise InputError(refusal)
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def check(self) -> None:
        self._renew()
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        if self._is_lost:
            raise RunFailed(f"another job has taken over {self._path.parent} while this one could not reach the store")

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        try:
            if self._is_ours(self._read()):
                self._path.fs.rm_file(self._path.path)
        except Exception as error:  # it lapses by itself
            log.warning("cannot release %s: %s", self._path, error)

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            try:
                self._renew()
            except Exception as error:  # the work itself will say if the store stays down
                log.warning("cannot renew %s: %s", self._path, error)

    def _renew(self) -> None:
        with self._lock:
            if not self._is_lost:
                seen = self._read()
                # A write that is refused may be our own, repeated by the client, so the file decides.
                self._is_lost = not (
                    self._is_ours(seen) and (self._write(replacing=seen) or self._is_ours(self._read()))
                )

    def _is_ours(self, seen: tuple[str, str | None] | None) -> bool:
        return seen is not None and seen[0].startswith(self._holder)

    def _read(self) -> tuple[str, str | None] | None:
        """The file's content, and its ETag on S3."""
        fs, path = self._path.fs, self._path.path
        with suppress(FileNotFoundError):
            tag = fs.info(path, refresh=True).get("ETag") if self._path.protocol in ("s3", "s3a") else None
            return fs.cat_file(path).decode(errors="replace"), tag
        return None

    def _write(self, replacing: tuple[str, str | None] | None) -> bool:
        """Writes a new beat. It is false if the file is no longer the one that was seen."""
        condition: dict[str, str | None] = {}
        if self._path.protocol in ("s3", "s3a"):
            condition = {"IfMatch": replacing[1]} if replacing else {"IfNoneMatch": "*"}
        try:
            self._path.fs.pipe_file(self._path.path, f"{self._holder} {time.time()}".encode(), **condition)
        except OSError as error:
            code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if isinstance(error, FileExistsError) or code in PRECONDITION_FAILED:
                return False
            if code != "NotImplemented":
                raise
            self._path.fs.pipe_file(self._path.path, f"{self._holder} {time.time()}".encode())  # an older S3 server
        return True
