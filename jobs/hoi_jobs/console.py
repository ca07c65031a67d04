"""Shows how a job goes: bars on a terminal, and plain lines elsewhere."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm

from hoi_core.progress import draws_bars


class _AboveTheBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            tqdm.write(self.format(record), sys.stderr)
        except OSError:  # a closed pipe must not end the job
            self.handleError(record)


@contextmanager
def show_progress() -> Iterator[None]:
    """Within the block, jobs report on standard error, as the command does."""
    handler = _AboveTheBars()
    with ExitStack() as undo:
        undo.callback(draws_bars.reset, draws_bars.set(sys.stderr.isatty()))
        for logger in map(logging.getLogger, ("hoi_core", "hoi_pipelines", "hoi_jobs")):
            undo.callback(logger.setLevel, logger.level)
            undo.callback(logger.removeHandler, handler)
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)
        yield
