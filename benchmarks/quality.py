"""Evaluates the demo's bundle beside baselines, the union hole and the paper's ablations, and prints the table.

python benchmarks/quality.py DEMO FOLDER [--real CLIPS PRODUCTS] [--set A.B=C]

DEMO is the folder of a finished `hoi demo`. The other bundles are trained as its was. Run again, it resumes.
"""

import argparse
import csv
import sys
from pathlib import Path

import cv2
import numpy as np
import pyarrow.parquet as pq
from PIL import ImageOps
from scipy.stats import sem, t

from hoi_core.bundle import MARKER, Bundle
from hoi_core.media.mp4 import write_mp4
from hoi_core.media.video import Timeline, Video
from hoi_core.recipe import STAGES
from hoi_core.render.reenact import Swap, reenact
from hoi_core.store import locate
from hoi_core.studio.files import write_clip
from hoi_core.studio.scene import FPS
from hoi_core.studio.swaps import StudioSwap, without_dits
from hoi_core.tables.rows import ProductRow, VideoRow
from hoi_jobs.cli import main
from hoi_jobs.resolve import open_recipe
from hoi_pipelines.cluster.session import ray_session
from measure import hardware

SWAPS, FRAMES = range(16), 17  # the frozen set; the recipe was tuned on swaps 100 to 131
REAL_FRAMES = 41  # five windows
# Each bundle's settings, and the stages that they change. For the others it takes the demo's.
VARIANTS = {
    "union": (["hole.kind=union"], STAGES),
    "no-keyframe": (["use_keyframe=false"], ["video"]),
    "no-fusion": (["fusion=false"], ["video"]),
}
UNFINISHED = ["paste={photo_within: 0, source_within: 0}"]
BASELINES = ("inpainted", "no-dits")  # folders of videos
# A row's title, its model and its settings. The first is the one that the others are compared with.
STUDIO_ROWS = [
    ("`small`", "small", []),
    ("`draft`", "draft", []),
    ("`small` without its DiTs", "no-dits", []),
    ("`small`, `union` hole", "union", []),
    ("`small`, unfinished", "small", UNFINISHED),
    ("`union` hole, unfinished", "union", UNFINISHED),
    ("No key frame, unfinished", "no-keyframe", UNFINISHED),
    ("No fusion, unfinished", "no-fusion", UNFINISHED),
    ("Photo over `cv2.inpaint`", "inpainted", []),
]
REAL_ROWS = [row for row in STUDIO_ROWS if row[1] not in BASELINES]
COLUMNS = {
    **{f"{part}_psnr": (part.capitalize(), 1) for part in ("hole", "product", "hand", "background")},
    "hole_ssim": ("SSIM", 2),
    "fidelity": ("Fidelity", 2),
    "fidelity_rank": ("Rank", 1),
    "leftover": ("Leftover", 3),
    "flicker": ("Flicker", 1),
    "drift": ("Drift", 1),
    "frechet_dinov2": ("Fréchet", 0),
    "consistency_dinov2": ("Consistency", 3),
}


def flags(settings):
    return [word for setting in settings for word in ("--set", setting)]


def hoi(*arguments):
    if status := main(list(map(str, arguments))):
        sys.exit(f"hoi {arguments[0]} ended with status {status}")


def write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    return path


def bundle_of(name, demo, folder):
    """The bundle's folder. A variant is trained when it is first needed."""
    if name == "small":
        return demo / "run" / "bundle"
    (settings, stages), own = VARIANTS[name], folder / name
    if not (own / "bundle" / MARKER).exists():
        hoi("prepare", demo / "clips" / "clips.csv", "--out", own / "data", "--cache", demo / "cache", *flags(settings))
        hoi("train", own / "data", "--out", own / "run", *(["--stage", *stages] if len(stages) == 1 else []))
        runs = [word for stage in STAGES for word in (f"--{stage}", (own if stage in stages else demo) / "run")]
        hoi("export", *runs, "--out", own / "bundle")
    return own / "bundle"


def write_studio_set(folder, bundle):
    """Writes the swaps and the baselines' videos of them, and returns the arguments that name the set."""
    clips, products, pairs = [], [], []
    for name, number in ((f"{number:02}", number) for number in SWAPS):
        clips.append({"id": name} | {column: f"{name}/{column}.mp4" for column in ("video", "mask", "fingers")})
        products.append({"id": name, "image": f"{name}/product.png"})
        truths = {"truth": "video", "truth_mask": "mask", "truth_hand": "hand"}
        pairs.append({"video": name, "product": name} | {c: f"{name}/truth/{file}.mp4" for c, file in truths.items()})
        results = {baseline: locate(folder / baseline / name / f"{name}.mp4") for baseline in BASELINES}
        if results["no-dits"].exists():
            continue
        swap = StudioSwap(number, FRAMES)
        write_clip(swap.source, locate(folder / name), "fingers")
        write_clip(swap.truth, locate(folder / name / "truth"), "hand")
        # A carton fills its picture, which would then not count as cut out.
        ImageOps.expand(swap.product.image, 4).save(folder / name / "product.png")
        frames = inpainted(swap, Video(locate(folder / name / "video.mp4")))
        write_mp4(results["inpainted"], frames, Timeline.constant(FRAMES, FPS), crf=18)
        video = VideoRow(
            id=name, **{column: str(folder / file) for column, file in clips[-1].items() if column != "id"}
        )
        request = Swap(video, ProductRow(id=name, image=str(folder / products[-1]["image"])))
        reenact(request, without_dits(bundle, bundle.recipe), locate(folder.parent / "cache"), results["no-dits"])
    tables = {"clips": clips, "products": products, "pairs": pairs}
    clips, products, pairs = (write_table(folder / f"{name}.csv", rows) for name, rows in tables.items())
    return [clips, "--products", products, "--pairs", pairs]


def inpainted(swap, source):
    """The photo over an inpainted union hole: it draws no hand."""
    layout = swap.inputs(open_recipe("small", ["hole.kind=union"])).layout
    for frame, hole, box in zip(source.frames(), swap.holes(layout), layout.boxes, strict=True):
        filled = cv2.inpaint(frame, (hole > 0.5).astype(np.uint8), 3, cv2.INPAINT_TELEA)
        photo = layout.product.draw(box, swap.scene.view)
        yield np.rint(255 * photo[..., :3] + (1 - photo[..., 3:]) * filled).clip(0, 255).astype(np.uint8)


def evaluate(demo, folder, name, inputs, rows, shared):
    for number, (_, model, settings) in enumerate(rows):
        scored = ["--results", folder / name / model]
        if model not in BASELINES:
            scored = ["--model", model if model == "draft" else bundle_of(model, demo, folder)]
        out, unneeded = folder / "evaluations" / f"{name}-{number}", ["judges={dino: null, inception: null, amt: null}"]
        hoi(
            "evaluate",
            *inputs,
            *scored,
            "--out",
            out,
            "--cache",
            folder / "cache",
            *flags(settings + unneeded + shared),
        )


def lines_of(folder, name, rows):
    lines, first = {}, folder / "evaluations" / f"{name}-0"
    for number, (title, _, _) in enumerate(rows):
        own = folder / "evaluations" / f"{name}-{number}"
        summary = [row for row in pq.read_table(own / "summary.parquet").to_pylist() if row["mean"] is not None]
        for task in dict.fromkeys(row["task"] for row in summary):
            found = {row["metric"]: row for row in summary if row["task"] == task}
            cells = [cell(found.get(metric), digits) for metric, (_, digits) in COLUMNS.items()]
            difference = paired_difference(own, first, task) if number and "hole_psnr" in found else ""
            lines.setdefault(task, []).append([title, difference, *cells])
    for task, own in lines.items():
        yield from ([f"**{name.capitalize()}, {task}**", *[""] * (1 + len(COLUMNS))], *own)


def paired_difference(one, other, task):
    """PSNR in the hole in one evaluation less that in another, clip by clip: the mean and its 95% interval."""
    tables = (pq.read_table(each / "scores.parquet").to_pylist() for each in (one, other))
    ours, theirs = (
        {(row["video_id"], row["product_id"]): row["hole_psnr"] for row in rows if row["task"] == task}
        for rows in tables
    )
    differences = [ours[case] - theirs[case] for case in ours]
    return f"{np.mean(differences):+.2f} ±{t.ppf(0.975, len(differences) - 1) * sem(differences):.2f}"


def cell(row, digits):
    if not row:
        return ""
    return f"{row['mean']:.{digits}f}" + ("" if row["high"] is None else f" ±{row['high'] - row['mean']:.{digits}f}")


def print_table(lines):
    titles = ["", "Against `small`", *(title for title, _ in COLUMNS.values())]
    measured = [column for column in range(len(titles)) if any(line[column] for line in lines)]
    for cells in (titles, ["---"] * len(titles), *lines):
        print(f"| {' | '.join(cells[column] for column in measured)} |")


def absolute(path):
    return Path(path).absolute()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("demo", type=absolute)
    parser.add_argument("folder", type=absolute)
    parser.add_argument("--real", nargs=2, type=absolute, metavar=("CLIPS", "PRODUCTS"))
    parser.add_argument("--set", action="append", default=[], metavar="A.B=C", help="for every evaluation")
    given = parser.parse_args()
    small = Bundle.open(locate(bundle_of("small", given.demo, given.folder)))
    sets = {"studio": (write_studio_set(given.folder / "studio", small), STUDIO_ROWS)}
    if given.real:
        sets["real"] = ([given.real[0], "--products", given.real[1], "--frames", REAL_FRAMES], REAL_ROWS)
    with ray_session():
        for name, (inputs, rows) in sets.items():
            evaluate(given.demo, given.folder, name, inputs, rows, given.set)
    print(hardware())
    print_table([line for name, (_, rows) in sets.items() for line in lines_of(given.folder, name, rows)])
