"""A log line now and then while a long loop runs."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

log = logging.getLogger(__name__)
Item = TypeVar("Item")


def progress(items: Iterable[Item], total: int, label: str, every_seconds: float = 15) -> Iterator[Item]:
    began = reported = 0.0
    for done, item in enumerate(items, start=1):
        now = time.monotonic()
        if done == 1:  # the first item pays for loading models
            began = reported = now
        elif now - reported >= every_seconds:
            log.info("%s: %d of %d, about %.0f s left", label, done, total, (now - began) / (done - 1) * (total - done))
            reported = now
        yield item
