"""`hoi prepare` and `hoi catalog` beside a plain loop over the same stages, in one process for each core.

python benchmarks/overhead.py FOLDER BUNDLE [prepare] [catalog]

Rates are taken from the times at which outputs appear, after the first fifth, so that neither side's start counts.
"""

import argparse
import math
import multiprocessing
import os
import shutil
from functools import cache, partial
from pathlib import Path
from statistics import median

from films import FPS, write_table
from hoi_core.catalog.folder import Folder
from hoi_core.catalog.plan import CatalogPlan, Request
from hoi_core.catalog.stages import EncodeStage, RenderItem, RenderStage
from hoi_core.dataset.encoding import encoding_of
from hoi_core.preparation.items import Item, Workspace
from hoi_core.preparation.stages import CutStage, LatentStage
from hoi_core.preparation.tracks import TrackStage
from hoi_core.render.tasks import segments_of
from hoi_core.stages import Counters
from hoi_core.store import locate
from hoi_core.studio.products import make_product
from hoi_core.tables.pairs import list_pairs
from hoi_core.tables.sources import list_products, list_videos
from hoi_jobs.resolve import open_model, open_recipe
from measure import hardware, hoi

CLIP, REPEATS = (3 * FPS, 480, 272), 3


@cache
def prepare_stages(out):
    recipe = open_recipe("small", [])
    return [
        stage(Workspace(recipe, encoding_of(recipe), out, out / "cache"))
        for stage in (CutStage, TrackStage, LatentStage)
    ]


@cache
def catalog_stages(bundle, out):
    model = open_model(bundle, None, [])
    return [
        RenderStage(model, Folder(out), Counters(), math.inf, "cpu"),
        EncodeStage(model, Folder(out), Counters(), ""),
    ]


def through(stages, item):
    items = [item]
    for stage in stages():
        items = [result for item in items for result in stage(item)]


def plain_loop(stages, items):
    os.environ["OMP_NUM_THREADS"] = "1"  # as Ray sets it for each actor
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.map(partial(through, stages), items, chunksize=1)


def prepare(folder, bundle, out):
    table = write_table(folder / "clips", 40, CLIP)
    items = [Item(row=row) for row in list_videos(locate(table))]
    loop = partial(plain_loop, partial(prepare_stages, locate(out)), items)
    return loop, partial(hoi, "prepare", table, "--out", out), "shards/*.parquet"


def catalog(folder, bundle, out):
    table, photos, tracks = write_table(folder / "clips", 4, CLIP), folder / "photos", folder / "cache"
    photos.mkdir(exist_ok=True)
    for number in range(5):
        make_product(number).save(photos / f"{number}.png")
    pairs = list_pairs(list_videos(locate(table)), list_products(locate(photos)), None)
    plan = CatalogPlan(Request(pairs, open_model(bundle, None, []), Folder(locate(out)), locate(tracks)))
    items = []
    for name, entry in plan.entries.items():
        spec = plan.spec(entry.pair)
        plan.preparer.prepare_video(entry.pair.video, spec.video, locate(folder / "candidates.png"))
        plan.preparer.prepare_product(entry.pair.product, spec.product)
        (segment,) = segments_of(plan.preparer.cache.summary(spec.video).outline)
        items.append(RenderItem(name, spec, entry.origin, segment))
    command = partial(hoi, "catalog", table, photos, "--model", bundle, "--out", out, "--cache", tracks)
    return partial(plain_loop, partial(catalog_stages, bundle, locate(out)), items), command, "*/*.mp4"


def rate(run, out, pattern):
    """Outputs a minute, and what the run returned."""
    shutil.rmtree(out, ignore_errors=True)
    cost = run()
    times = sorted(file.stat().st_mtime for file in out.glob(pattern))
    times = times[len(times) // 5 - 1 :]
    return 60 * (len(times) - 1) / (times[-1] - times[0]), cost


if __name__ == "__main__":
    known = {job.__name__: job for job in (prepare, catalog)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda path: Path(path).absolute())
    parser.add_argument("bundle")
    parser.add_argument("names", nargs="*", default=list(known))
    parser.add_argument("--repeats", type=int, default=REPEATS)
    given = parser.parse_args()
    print(hardware())
    for name in given.names:
        out = given.folder / "out"
        shutil.rmtree(out, ignore_errors=True)
        *runs, pattern = known[name](given.folder, given.bundle, out)
        plain, ours = zip(*([rate(run, out, pattern) for run in runs] for _ in range(given.repeats)), strict=True)
        medians = []
        for label, results in (("plain loop", plain), (f"hoi {name}", ours)):
            rates = [each for each, _ in results]
            medians.append(median(rates))
            print(f"{label}: {medians[-1]:.1f} a minute ({min(rates):.1f} to {max(rates):.1f})")
        print(f"{medians[1] / medians[0]:.0%} of the loop's rate; peak {max(c.total for _, c in ours):.1f} GiB in all")
