"""`hoi demo`: a draft, then prepare, train and reenact on rendered clips, and a page of the results."""

import logging
import math
import time
from dataclasses import asdict

import numpy as np
from upath import UPath

from hoi_core.arrays import Frame
from hoi_core.bundle import Bundle
from hoi_core.machine import best_device
from hoi_core.media.video import Video
from hoi_core.models.families import family_of
from hoi_core.recipe import STAGES, Recipe
from hoi_core.render.reenact import Swap, reenact
from hoi_core.render.renderer import Renderer
from hoi_core.reports.ownership import has_own_page
from hoi_core.reports.pages import write_html
from hoi_core.reports.pictures import hole_panel, product_panel, write_side_by_side
from hoi_core.store import write_json
from hoi_core.studio.files import write_clip
from hoi_core.studio.scene import FPS
from hoi_core.studio.swaps import StudioSwap, score
from hoi_core.tables.rows import ProductRow, VideoRow
from hoi_core.tables.sources import list_videos
from hoi_core.training.checkpoint import Checkpoint
from hoi_core.training.export import export_bundle
from hoi_pipelines.cluster.session import ray_session

log = logging.getLogger(__name__)
SHOWN = (0, 1, 2)  # the first held-out swaps
SHOWN_FRAMES = 41
SCORED = 16  # swaps; fewer after a short training


def demo(out: UPath, recipe: Recipe, clips: int, cache: UPath) -> UPath:
    """Runs the demo, and returns its page."""
    began = time.monotonic()
    has_own_page(out / "index.html", "demo")

    def announce(step: str) -> None:
        log.info("[%3.0f s] %s", time.monotonic() - began, step)

    swaps = {f"swap-{number}": StudioSwap(number, SHOWN_FRAMES) for number in SHOWN}
    for name, swap in swaps.items():
        write_clip(swap.source, out / name, "fingers")
        with (out / name / "product.png").open("wb") as photo:
            swap.product.image.save(photo, "PNG")
        reenact(_request(out / name), Renderer.of("draft", recipe), cache, out / name / "draft.mp4")
    announce(f"a draft, made with no model, to watch meanwhile: {out / next(iter(swaps)) / 'draft.mp4'}")

    # Ray and MLflow take seconds to import, which the draft need not wait for.
    from hoi_pipelines.prepare import prepare
    from hoi_pipelines.studio import render_training_set
    from hoi_pipelines.train import train

    with ray_session():
        announce(f"rendering {clips} studio clips")
        table = render_training_set(out / "clips", clips)
        announce("preparing them")
        prepare(list_videos(table), recipe, out / "dataset", cache)
        announce("training both DiTs")
        train(out / "dataset", out / "run", recipe, STAGES)
    bundle = export_bundle({stage: Checkpoint.find(out / "run", stage) for stage in STAGES}, out / "run" / "bundle")

    announce(f"swapping in products that they never saw, with {bundle.folder}")
    for name, swap in swaps.items():
        _show(swap, bundle, recipe, cache, out / name)
    scores = score(bundle, recipe, best_device(), swaps=min(SCORED, math.ceil(clips / 4)))
    write_json(out / "scores.json", asdict(scores))
    families = [family_of(recipe, stage) for stage in STAGES]
    parameters = {str(one.stage): one.build_empty(one.config()).num_parameters() for one in families}
    write_html(out / "index.html", "demo_page.html", folders=list(swaps), scores=scores, parameters=parameters)
    others = f"{scores.hole_from_draft:.1f} for the draft and {scores.hole_without_dits:.1f} without the DiTs"
    announce(f"PSNR in the hole: {scores.hole:.1f} dB, against {others}")
    announce(f"on the product: {scores.product:.1f} dB, and {scores.product_from_other_photo:.1f} with a wrong photo")
    return out / "index.html"


def _request(folder: UPath) -> Swap:
    files = {name: str(folder / f"{name}.mp4") for name in ("video", "mask", "fingers")}
    return Swap(VideoRow.model_validate({"id": "", **files}), ProductRow(id="", image=str(folder / "product.png")))


def _show(swap: StudioSwap, bundle: Bundle, recipe: Recipe, cache: UPath, folder: UPath) -> None:
    def frames(name: str) -> Frame:
        return np.stack(list(Video(folder / name).frames()))

    reenact(_request(folder), Renderer.of(str(bundle.folder), recipe, bundle), cache, folder / "result.mp4")
    source = frames("video.mp4")
    panels = {
        "source": source,
        "product": product_panel(swap.product, source),
        "hole": hole_panel(source, swap.holes(swap.inputs(recipe).layout)),
        "result (both DiTs)": frames("result.mp4"),
        "draft (no model)": frames("draft.mp4"),
        "truth": np.stack([shot.frame for shot in swap.truth]),
    }
    write_side_by_side(panels, folder / "side-by-side.mp4", FPS)
