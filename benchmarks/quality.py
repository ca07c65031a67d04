"""Trains `small` and both of the paper's ablations, evaluates them beside two baselines, and prints the table.

python benchmarks/quality.py FOLDER REAL_CLIPS REAL_PRODUCTS

REAL_CLIPS is a table whose `split` is train or test. Run again, it resumes.
"""

import argparse
import csv
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pyarrow.parquet as pq
from PIL import ImageOps

from hoi_core.media.mp4 import write_mp4
from hoi_core.media.video import Timeline, Video
from hoi_core.store import locate
from hoi_core.studio.files import write_clip
from hoi_core.studio.scene import FPS
from hoi_core.studio.swaps import StudioSwap
from hoi_core.tables.sources import list_videos
from hoi_jobs.cli import main
from hoi_jobs.resolve import open_recipe
from hoi_pipelines.cluster.session import ray_session
from hoi_pipelines.studio import render_training_set
from measure import hardware

TRAINING_CLIPS, STEPS = 800, {"keyframe": 4500, "video": 4000}
SWAPS, FRAMES = range(16), 17  # the frozen set; the recipe was tuned on swaps 100 to 131
REAL_FRAMES = 41  # five windows
SETTINGS = {"small": [], "no-keyframe": ["use_keyframe=false"], "no-fusion": ["fusion=false"]}
NO_DETAIL, NO_SOURCE = "paste.photo_within=0", "paste.source_within=0"
# A row's title, its model and its settings.
STUDIO_ROWS = [
    ("Photo over `cv2.inpaint`", None, []),
    ("`draft`", "draft", []),
    ("`small`", "small", []),
    ("`small`, no detail", "small", [NO_DETAIL]),
    ("`small`, DiTs alone", "small", [NO_DETAIL, NO_SOURCE]),
    ("No key frame, DiT alone", "no-keyframe", [NO_DETAIL, NO_SOURCE]),
    ("No fusion, DiTs alone", "no-fusion", [NO_DETAIL, NO_SOURCE]),
]
REAL_ROWS = [STUDIO_ROWS[row] for row in (1, 2, 4, 5, 6)]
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


def train(folder, real):
    """The ablations change only the video DiT, so all three share the key-frame DiT."""
    with ray_session():
        rows = [*list_videos(render_training_set(locate(folder / "clips"), TRAINING_CLIPS))]
        rows += [row for row in list_videos(locate(real)) if row.split == "train"]
        table = folder / "training.jsonl"
        table.write_text("\n".join(row.model_dump_json(exclude={"extra"}, exclude_defaults=True) for row in rows))
        longer = [f"{stage}.training.steps={steps}" for stage, steps in STEPS.items()]
        for name, settings in SETTINGS.items():
            hoi(
                "prepare",
                table,
                "--out",
                folder / name / "data",
                "--cache",
                folder / "cache",
                *flags(longer + settings),
            )

    def stage(name, stage):
        command = ["train", folder / name / "data", "--out", folder / name / "run", "--stage", stage]
        subprocess.run([sys.executable, "-m", "hoi_jobs", *command], check=True)

    with ThreadPoolExecutor(2) as two_cores:
        list(two_cores.map(stage, ["small", *SETTINGS], ["keyframe", *["video"] * len(SETTINGS)]))
    for name in SETTINGS:
        runs = ["--keyframe", folder / "small" / "run", "--video", folder / name / "run"]
        hoi("export", *runs, "--out", folder / name / "bundle")


def write_studio_set(folder):
    """Returns the arguments that name it. `inpainted` gets the baseline: told what the DiTs are, it draws no hand."""
    clips, products, pairs = [], [], []
    for name, number in ((f"{number:02}", number) for number in SWAPS):
        clips.append({"id": name} | {column: f"{name}/{column}.mp4" for column in ("video", "mask", "fingers")})
        products.append({"id": name, "image": f"{name}/product.png"})
        truths = {"truth": "video", "truth_mask": "mask", "truth_hand": "hand"}
        pairs.append({"video": name, "product": name} | {c: f"{name}/truth/{file}.mp4" for c, file in truths.items()})
        if (baseline := locate(folder / "inpainted" / name / f"{name}.mp4")).exists():
            continue
        swap = StudioSwap(number, FRAMES)
        write_clip(swap.source, locate(folder / name), "fingers")
        write_clip(swap.truth, locate(folder / name / "truth"), "hand")
        # A carton fills its picture, which would then not count as cut out.
        ImageOps.expand(swap.product.image, 4).save(folder / name / "product.png")
        frames = inpainted(swap, Video(locate(folder / name / "video.mp4")))
        write_mp4(baseline, frames, Timeline.constant(FRAMES, FPS), crf=18)
    tables = {"clips": clips, "products": products, "pairs": pairs}
    clips, products, pairs = (write_table(folder / f"{name}.csv", rows) for name, rows in tables.items())
    return [clips, "--products", products, "--pairs", pairs]


def inpainted(swap, source):
    layout = swap.layout(open_recipe("small", []))
    for frame, hole, box in zip(source.frames(), swap.holes(layout), layout.boxes, strict=True):
        filled = cv2.inpaint(frame, (hole > 0.5).astype(np.uint8), 3, cv2.INPAINT_TELEA)
        photo = layout.product.draw(box, swap.scene.view)
        yield np.rint(255 * photo[..., :3] + (1 - photo[..., 3:]) * filled).clip(0, 255).astype(np.uint8)


def evaluate(folder, name, inputs, rows):
    for number, (_, model, settings) in enumerate(rows):
        scored = ["--results", folder / name / "inpainted"]
        if model:
            scored = ["--model", model if model == "draft" else folder / model / "bundle"]
        out, unneeded = folder / "evaluations" / f"{name}-{number}", ["judges={dino: null, inception: null, amt: null}"]
        hoi("evaluate", *inputs, *scored, "--out", out, "--cache", folder / "cache", *flags(settings + unneeded))


def lines_of(folder, name, rows):
    lines = {}
    for number, (title, _, _) in enumerate(rows):
        stored = pq.read_table(folder / "evaluations" / f"{name}-{number}" / "summary.parquet")
        summary = [row for row in stored.to_pylist() if row["mean"] is not None]
        for task in dict.fromkeys(row["task"] for row in summary):
            found = {row["metric"]: row for row in summary if row["task"] == task}
            cells = [cell(found.get(metric), digits) for metric, (_, digits) in COLUMNS.items()]
            lines.setdefault(task, []).append([title, *cells])
    for task, own in lines.items():
        yield from ([f"**{name.capitalize()}, {task}**", *[""] * len(COLUMNS)], *own)


def cell(row, digits):
    if not row:
        return ""
    return f"{row['mean']:.{digits}f}" + ("" if row["high"] is None else f" ±{row['high'] - row['mean']:.{digits}f}")


def print_table(folder):
    lines = [*lines_of(folder, "studio", STUDIO_ROWS), *lines_of(folder, "real", REAL_ROWS)]
    for cells in (["", *(title for title, _ in COLUMNS.values())], ["---"] * (1 + len(COLUMNS)), *lines):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for argument in ("folder", "real_clips", "real_products"):
        parser.add_argument(argument, type=lambda path: Path(path).absolute())
    given = parser.parse_args()
    train(given.folder, given.real_clips)
    real = [given.real_clips, "--products", given.real_products, "--frames", REAL_FRAMES]
    with ray_session():
        evaluate(given.folder, "studio", write_studio_set(given.folder / "studio"), STUDIO_ROWS)
        evaluate(given.folder, "real", real, REAL_ROWS)
    print(hardware())
    print_table(given.folder)
