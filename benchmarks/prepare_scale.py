"""How `hoi prepare` scales with the number of clips and with a video's length. All clips have given masks.

python benchmarks/prepare_scale.py FOLDER [clips] [length]
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from hoi_core.arrays import Frame
from hoi_core.media.mp4 import write_mp4
from hoi_core.media.video import Timeline
from hoi_core.store import locate
from hoi_core.training.dataset import Dataset

FPS = 25
TINY_RECIPE = ["views.window=5", "views.buckets=[[16, 16]]", "pairs.variants=1"]


def film(seed: int, count: int, width: int, height: int, as_mask: bool) -> Iterator[Frame]:
    """A coloured square that swings before a still pattern."""
    rng = np.random.default_rng(seed)
    pattern = rng.integers(40, 216, (4, 4, 3), np.uint8).repeat(height // 4, 0).repeat(width // 4, 1)
    colour, side = rng.integers(0, 256, 3), height // 3
    for index in range(count):
        frame = np.zeros_like(pattern) if as_mask else pattern.copy()
        x = round((width - side) * (0.5 + 0.4 * np.sin(seed + index / 17)))
        frame[side : 2 * side, x : x + side] = 255 if as_mask else colour
        yield frame


def write_clip(folder: Path, shape: tuple[int, int, int], seed: int) -> None:
    for name, as_mask in (("mask", True), ("video", False)):
        if not (path := locate(folder / f"{seed:05}-{name}.mp4")).exists():
            write_mp4(path, film(seed, *shape, as_mask), Timeline.constant(shape[0], FPS), threads=1)


def write_table(folder: Path, clips: int, shape: tuple[int, int, int]) -> Path:
    """`shape` is frames, width, height."""
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(write_clip, folder, shape), range(clips), chunksize=50))
    rows = (f"{seed:05},{seed:05}-video.mp4,{seed:05}-mask.mp4" for seed in range(clips))
    table = folder / f"{clips}.csv"
    table.write_text("\n".join(["id,video,mask", *rows]))
    return table


def prepare(table: Path, settings: list[str], fresh: bool = True) -> tuple[float, float, float]:
    """Seconds, and peak GiB of all the job's processes together and of the largest."""
    out = table.with_suffix(".dataset")
    if fresh:
        shutil.rmtree(out, ignore_errors=True)
    flags = [word for setting in settings for word in ("--set", setting)]
    began, total, largest = time.monotonic(), 0, 0
    job = psutil.Popen(
        [sys.executable, "-m", "hoi_jobs", "prepare", table, "--out", out, *flags], stdout=subprocess.DEVNULL
    )
    while job.poll() is None:
        with suppress(psutil.NoSuchProcess):
            sizes = [process.memory_info().rss for process in (job, *job.children(recursive=True))]
            total, largest = max(total, sum(sizes)), max(largest, *sizes)
        time.sleep(0.25)
    if job.returncode or len(Dataset(locate(out)).manifest.clips) != len(table.read_text().splitlines()) - 1:
        sys.exit(f"prepare did not accept all of {table}")
    return time.monotonic() - began, total / 2**30, largest / 2**30


def clips(folder: Path) -> None:
    few, many = (write_table(folder / "tiny", count, (5, 32, 32)) for count in (1900, 19_000))
    short, long = (prepare(table, TINY_RECIPE)[0] for table in (few, many))
    print(f"1,900 clips: {short:.0f} s; 19,000: {long:.0f} s; {long / short:.1f} times")
    again = prepare(many, TINY_RECIPE, fresh=False)[0]
    os.utime(folder / "tiny" / "00000-video.mp4")
    touched = prepare(many, TINY_RECIPE, fresh=False)[0]
    print(f"rerun of 19,000: {again:.0f} s; with one file touched, which starts Ray: {touched:.0f} s")


def length(folder: Path) -> None:
    peaks = []
    for seconds in (20, 200):
        table = write_table(folder / f"long-{seconds}", 1, (seconds * FPS, 480, 272))
        _, total, largest = prepare(table, ["pairs.variants=1"])
        peaks.append(np.array([total, largest]))
        print(f"{seconds} s of 480x272: peak {total:.2f} GiB in all, {largest:.2f} GiB in the largest process")
    print("{:.2f} and {:.2f} times".format(*peaks[1] / peaks[0]))


if __name__ == "__main__":
    known = {benchmark.__name__: benchmark for benchmark in (clips, length)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the clips and datasets")
    parser.add_argument("names", nargs="*", default=list(known), help="default: both")
    arguments = parser.parse_args()
    print(f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.machine()}")
    for name in arguments.names:
        known[name](arguments.folder.absolute())
