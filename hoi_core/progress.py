"""A log line now and then while a long loop runs, and a chance to stop it."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

log = logging.getLogger(__name__)
Item = TypeVar("Item")
EVERY_SECONDS = 15.0
_check: ContextVar[Callable[[], None]] = ContextVar("check", default=lambda: None)


@contextmanager
def interruptible(check: Callable[[], None]) -> Iterator[None]:
    """Within the block, this thread's loops call `check` with each log line. It stops them by raising."""
    before = _check.set(check)
    try:
        yield
    finally:
        _check.reset(before)


def progress(items: Iterable[Item], total: int, label: str) -> Iterator[Item]:
    began = reported = 0.0
    for done, item in enumerate(items, start=1):
        now = time.monotonic()
        if done == 1:  # the first item pays for loading models
            began = reported = now
        elif now - reported >= EVERY_SECONDS:
            _check.get()()
            log.info("%s: %d of %d, about %.0f s left", label, done, total, (now - began) / (done - 1) * (total - done))
            reported = now
        yield item
