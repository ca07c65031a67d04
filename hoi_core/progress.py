"""Progress of long loops, as a bar or a periodic log line, with cooperative cancellation."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm import tqdm

log = logging.getLogger(__name__)
Item = TypeVar("Item")
EVERY_SECONDS = 15.0
BAR_FORMAT = "{l_bar}{bar}| {n_fmt} of {total_fmt}, {remaining} left"
_check: ContextVar[Callable[[], None]] = ContextVar("check", default=lambda: None)
draws_bars = ContextVar("draws_bars", default=False)


@contextmanager
def interruptible(check: Callable[[], None]) -> Iterator[None]:
    """Makes this thread's `progress` loops call `check` periodically within the block. It cancels them by raising."""
    outer = _check.get()

    def both() -> None:
        outer()
        check()

    _check.set(both)
    try:
        yield
    finally:
        _check.set(outer)  # a token would not do: a replica ends its block in another context


def bar(total: int, label: str, done: int = 0) -> Any:
    """A tqdm bar, disabled unless `draws_bars` is set."""
    return tqdm(desc=label, total=total, initial=done, leave=False, bar_format=BAR_FORMAT, disable=not draws_bars.get())


def progress(items: Iterable[Item], total: int, label: str) -> Iterator[Item]:
    began = reported = 0.0
    with bar(total, label) as drawn:
        for done, item in enumerate(items, start=1):
            now = time.monotonic()
            drawn.update()
            if done == 1:  # the first item pays for loading models
                began = reported = now
            elif now - reported >= EVERY_SECONDS:
                _check.get()()
                if drawn.disable:
                    left = tqdm.format_interval((now - began) / (done - 1) * (total - done))
                    log.info("%s: %d of %d, about %s left", label, done, total, left)
                reported = now
            yield item
