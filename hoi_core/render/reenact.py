"""One video and one product, from files to a file."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from upath import UPath

from hoi_core.bundle import Bundle
from hoi_core.errors import InputError
from hoi_core.layout.keep import Keep
from hoi_core.layout.plan import plan_swap
from hoi_core.media.masks import read_masks
from hoi_core.media.mp4 import Sound, write_mp4
from hoi_core.media.photo import read_photo
from hoi_core.media.video import Video
from hoi_core.progress import progress
from hoi_core.recipe import Recipe
from hoi_core.render.choice import review
from hoi_core.render.dit import DitRenderer
from hoi_core.render.draft import DraftRenderer
from hoi_core.render.swap import Renderer, swap_frames
from hoi_core.store import require_file, require_folder
from hoi_core.tracking.cutout import cut_out
from hoi_core.tracking.target import Box, Target
from hoi_core.tracking.tracker import Tracker


@dataclass(frozen=True)
class Swap:
    video: UPath
    product: UPath
    target: Target
    start: float = 0
    end: float | None = None
    product_box: Box | None = None
    fingers: UPath | None = None  # masks of what the draft keeps in front
    keep: UPath | None = None  # masks of what the hole leaves alone, besides faces
    scale: float = 1
    rotate: float = 0
    seed: int = 0
    audio: UPath | Literal["keep", "drop"] = "keep"


def reenact(swap: Swap, model: Bundle | Literal["draft"], recipe: Recipe, cache: UPath, out: UPath) -> None:
    """Whatever can be checked quickly is checked first, since tracking takes minutes on a CPU."""
    _check_output(out, swap)
    require_file(swap.video, "video")
    photo = read_photo(swap.product)
    if isinstance(model, Bundle):
        model.check_fits(recipe)
    video = Video(swap.video, swap.start, swap.end)
    swap.target.check(video)
    sound = _sound(swap, video)
    fingers = read_masks(swap.fingers, video) if swap.fingers else None
    kept = read_masks(swap.keep, video) if swap.keep else None

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tracker = Tracker(recipe.tracking, cache, device)
    product = cut_out(photo, tracker.sam, swap.product_box)
    candidates = out.with_name(f"{out.stem}.candidates.png")
    track = tracker.track(video, swap.target, partial(review, video, swap.target.text, candidates))
    if not track.boxes.appearances:
        raise InputError(f"SAM could not outline the object that the detector found in {swap.video}: give --box")
    keep = Keep(track.faces if recipe.hole.keep_faces else track.faces[:, :0], kept.__getitem__ if kept else None)
    layout = plan_swap(track.boxes, product, (video.height, video.width), recipe, swap.scale, swap.rotate, keep)

    renderer: Renderer
    if isinstance(model, Bundle):
        renderer, made_by = DitRenderer(*model.load(recipe, device), swap.seed), f"both DiTs, seed {swap.seed}"
    else:
        renderer, made_by = (
            DraftRenderer(track, fingers or tracker.fingers(video, track), recipe.hole),
            "draft, no model",
        )
    frames = progress(swap_frames(video.frames(), layout, renderer), len(video), "rendering")
    comment = f"Synthetically edited by idit-hoi ({made_by})"
    write_mp4(out, frames, video.timeline, video.colour, sound, comment=comment)


def _sound(swap: Swap, video: Video) -> Sound | None:
    if swap.audio == "drop":
        return None
    if swap.audio == "keep":
        return Sound(swap.video, video.origin, None if swap.end is None else video.timeline.end)
    return Sound.from_file(swap.audio, video.timeline.end)


def _check_output(out: UPath, swap: Swap) -> None:
    if out.suffix.lower() != ".mp4" or out.is_dir():
        raise InputError(f"output {out} must be a file whose name ends in .mp4")
    inputs = (swap.video, swap.product, swap.target.mask, swap.fingers, swap.keep, swap.audio)
    if out.resolve() in [path.resolve() for path in inputs if path and not isinstance(path, str)]:
        raise InputError(f"output {out} would overwrite an input")
    require_folder(out.parent)
