"""How `hoi prepare` scales with the number of clips and with a video's length. All clips have given masks.

python benchmarks/prepare_scale.py FOLDER [clips] [length]
"""

import argparse
import os
import shutil
from pathlib import Path

import numpy as np

from films import FPS, write_table
from measure import Cost, hardware, hoi

TINY_RECIPE = ("views.window=5", "views.buckets=[[16, 16]]", "pairs.variants=1")


def prepare(table: Path, settings: tuple[str, ...], fresh: bool = True) -> Cost:
    out = table.with_suffix(".dataset")
    if fresh:
        shutil.rmtree(out, ignore_errors=True)
    return hoi("prepare", table, "--out", out, settings=settings)  # its status is 3 if a clip is left out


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
        _, total, largest = prepare(table, ("pairs.variants=1",))
        peaks.append(np.array([total, largest]))
        print(f"{seconds} s of 480x272: peak {total:.2f} GiB in all, {largest:.2f} GiB in the largest process")
    print("{:.2f} and {:.2f} times".format(*peaks[1] / peaks[0]))


if __name__ == "__main__":
    known = {benchmark.__name__: benchmark for benchmark in (clips, length)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the clips and datasets")
    parser.add_argument("names", nargs="*", default=list(known), help="default: both")
    arguments = parser.parse_args()
    print(hardware())
    for name in arguments.names:
        known[name](arguments.folder.absolute())
