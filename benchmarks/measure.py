"""Time and memory of a `hoi` command."""

import os
import platform
import subprocess
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    seconds: float
    total: float  # peak GiB of all the job's processes together
    largest: float  # and of the largest


def hoi(*arguments: object, settings: tuple[str, ...] = ()) -> Cost:
    flags = [word for setting in settings for word in ("--set", setting)]
    began, total, largest = time.monotonic(), 0, 0
    job = psutil.Popen([sys.executable, "-m", "hoi_jobs", *map(str, arguments), *flags], stdout=subprocess.DEVNULL)
    while job.poll() is None:
        with suppress(psutil.NoSuchProcess):
            sizes = [process.memory_info().rss for process in (job, *job.children(recursive=True))]
            total, largest = max(total, sum(sizes)), max(largest, *sizes)
        time.sleep(0.2)
    if job.returncode:
        sys.exit(f"hoi {arguments[0]} ended with status {job.returncode}")
    return Cost(time.monotonic() - began, total / 2**30, largest / 2**30)


def hardware() -> str:
    return f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.machine()}"
