"""How rendering scales with a video's length, how long a large catalog takes to plan, and how fast the draft is.

python benchmarks/render_scale.py FOLDER length BUNDLE
python benchmarks/render_scale.py FOLDER plan BUNDLE
python benchmarks/render_scale.py FOLDER draft VIDEO PHOTO X0,Y0,X1,Y1
"""

import argparse
import shutil
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from films import FPS, write_table
from hoi_core.inputs.preparer import InputPreparer
from hoi_core.media.video import Video
from hoi_core.recipe import Tracking
from hoi_core.store import locate
from hoi_core.studio.products import make_product
from hoi_core.tables.sources import list_videos
from measure import hardware, hoi


def length(folder: Path, bundle: str) -> None:
    """From nothing cached, as one process and as a catalog."""
    make_product(0).save(photo := folder / "photo.png")
    for command in ("reenact", "catalog"):
        costs = []
        for seconds in (20, 200):
            table, out = write_table(folder / f"long-{seconds}", 1, (seconds * FPS, 480, 272)), folder / "out"
            shutil.rmtree(out, ignore_errors=True)
            (row,) = list_videos(locate(table))
            one = [row.video, photo, "--mask", row.mask, "--fingers", row.fingers, "--out", out / "result.mp4"]
            given = one if command == "reenact" else [table, photo, "--out", out]
            costs.append(cost := hoi(command, *given, "--model", bundle, "--cache", out / "cache"))
            print(f"{command}, {seconds} s of 480x272:", "{:.0f} s, {:.2f} GiB, {:.2f} in one process".format(*cost))
        print("{:.1f} times the time; {:.2f} and {:.2f} times the memory".format(*np.divide(costs[1], costs[0])))


def plan(folder: Path, bundle: str) -> None:
    """20 tracked videos of a minute, and 500 new photos of a megapixel, each of its own shape."""
    table, photos, cache = write_table(folder / "minutes", 20, (60 * FPS, 160, 96)), folder / "photos", folder / "cache"
    inputs = InputPreparer(Tracking(), locate(cache), "cpu")
    for row in list_videos(locate(table)):
        inputs.prepare_video(row, inputs.keys_of_video(row, with_hands=True), locate(folder / "candidates.png"))
    photos.mkdir(exist_ok=True)
    for number in range(500):
        if not (path := photos / f"{number:03}.png").exists():
            canvas = Image.new("RGBA", (1000, 1000))
            canvas.paste(make_product(number % 50).resize((400 + number, 900)), (50, 50))
            canvas.save(path)
    cost = hoi("catalog", table, photos, "--model", bundle, "--out", folder / "new", "--cache", cache, "--dry-run")
    print(f"--dry-run over 10,000 pairs: {cost.seconds:.0f} s")


def draft(folder: Path, video: str, photo: str, box: str) -> None:
    """The whole command, with its start. The first run, which tracks, is not counted."""
    command = ["reenact", video, photo, "--box", box, "--model", "draft", "--out", folder / "draft.mp4"]
    runs = [hoi(*command, "--cache", folder / "cache", settings=("rendering.crf=18",)) for _ in range(4)]
    rates = [len(Video(locate(video))) / cost.seconds for cost in runs[1:]]
    print(f"draft: {median(rates):.1f} frames a second (from {min(rates):.1f} to {max(rates):.1f})")


if __name__ == "__main__":
    known = {benchmark.__name__: benchmark for benchmark in (length, plan, draft)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the clips and results")
    parser.add_argument("name", choices=known)
    parser.add_argument("inputs", nargs="+")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(hardware())
    known[arguments.name](arguments.folder.absolute(), *arguments.inputs)
