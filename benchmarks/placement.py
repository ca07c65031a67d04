"""Measures the product's pose against labelled frames, and draws contact sheets of drafts.

python benchmarks/placement.py VIDEOS LABELS PRODUCTS OUT [--cache URL] [--set A.B=C]

LABELS is a CSV file with a row for each labelled frame: `video` (an id), `frame`, `tilt` (of the object's upright
axis, in degrees clockwise), `length` (of anything on the object that its turning does not foreshorten, in any unit)
and, on some row, `face` (pixels from the hairline to the chin). The figures are for the first product.
"""

import argparse
import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from hoi_core.arrays import Frame
from hoi_core.inputs.preparer import InputPreparer
from hoi_core.layout.adjustment import Adjustment
from hoi_core.layout.geometry import side
from hoi_core.layout.view import View
from hoi_core.machine import best_device
from hoi_core.metrics.layout_checks import check_layout
from hoi_core.render.plan import FilePlan, RenderSpec
from hoi_core.store import home, locate
from hoi_core.tables.sources import list_products, list_videos
from hoi_jobs.resolve import open_model

FACE_CM, HEIGHT_CM, PANEL = 18.5, 12, 240


def figures(plan: FilePlan, sized: FilePlan, labels: list[dict[str, str]]) -> str:
    frames = [int(label["frame"]) for label in labels]
    tilts, lengths = (np.array([float(label[name]) for label in labels]) for name in ("tilt", "length"))
    boxes, track, fps = plan.layout.boxes, plan.inputs.boxes, plan.video.timeline.fps
    sizes = side(boxes) / np.interp(np.arange(len(boxes)), frames, lengths)
    face = np.median([float(label["face"]) for label in labels if label["face"]])
    height = np.nanmedian(sized.layout.boxes[:, 3]) / (HEIGHT_CM * face / FACE_CM)
    gap = max(
        check_layout(one.layout, track, range(index, index + 1), fps)["hand_gap"].value
        for one in (plan, sized)
        for index in np.flatnonzero(track.present).tolist()
    )
    tilt = np.abs(np.degrees(boxes[frames, 4]) - tilts).max()
    return f"{np.nanmax(sizes) / np.nanmin(sizes):.2f} | {tilt:.0f} | {gap:.2f} | {height:.2f}"


def strip(plan: FilePlan, frames: list[int], tinted: bool) -> Frame:
    """Close-ups of a draft. If `tinted`, what counts as a hand is green."""
    panels, extent = [], round(1.7 * np.nanmax(plan.inputs.boxes.cover[:, 2:4]))
    for index in frames:
        ((_, _, result),) = plan.compose(range(index, index + 1))
        if tinted and plan.layout.hands is not None:
            result = np.where(plan.layout.hands[index][..., None], result // 2 + np.uint8([0, 127, 0]), result)
        x, y = (np.nan_to_num(plan.inputs.boxes.smoothed[index, :2]) - extent / 2).astype(int).tolist()
        panels.append(replace(View.native(x, y, extent, extent), size=(PANEL, PANEL)).crop(result))
    return np.hstack(panels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("videos", "labels", "products", "out"):
        parser.add_argument(name)
    parser.add_argument("--cache", default=str(home() / "cache"))
    parser.add_argument("--set", action="append", default=[])
    given = parser.parse_args()
    renderer, cache, out = open_model("draft", None, given.set), locate(given.cache), locate(given.out)
    inputs, products = (
        InputPreparer(renderer.recipe.tracking, cache, best_device()),
        list_products(locate(given.products)),
    )
    labelled = list(csv.DictReader(Path(given.labels).read_text().splitlines()))
    out.mkdir(parents=True, exist_ok=True)
    print(f"| Clip | Size varies by | Tilt is off by | Gap to a hand | {HEIGHT_CM} cm, over the face's |")
    for video in list_videos(locate(given.videos)):
        inputs.prepare_video(video, keys := inputs.keys_of_video(video, True), out / "candidates.png")
        plans = []
        for product in [*products, products[0].model_copy(update={"height_cm": HEIGHT_CM})]:
            inputs.prepare_product(product, photo := inputs.keys_of_product(product))
            spec = RenderSpec.of(renderer, (keys, photo), Adjustment.of(video, product), 0, cache, out)
            plans.append(FilePlan(renderer, spec))
        labels = [label for label in labelled if label["video"] == video.id]
        print(f"| {video.id} | {figures(plans[0], plans[-1], labels)} |", flush=True)
        strips = [strip(plan, [int(label["frame"]) for label in labels], plan is plans[-1]) for plan in plans]
        Image.fromarray(np.vstack(strips)).save(str(out / f"{video.id}.png"))
