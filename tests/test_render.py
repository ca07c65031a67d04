"""Render plans and their generators, on studio swaps whose true result is known."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from factories import RECIPE
from hoi_core.bundle import Bundle
from hoi_core.layout.product import Product
from hoi_core.layout.view import View, chain_windows, plan_views
from hoi_core.media.morphology import dilate
from hoi_core.metrics.quality import psnr
from hoi_core.recipe import Paste, build_recipe
from hoi_core.render.dit import KeyframeGenerator, VideoGenerator
from hoi_core.render.draft import DraftGenerator
from hoi_core.render.finish import finish_frame
from hoi_core.render.plan import RenderPlan
from hoi_core.render.renderer import Renderer
from hoi_core.render.tasks import ChunkTask, WindowTask
from hoi_core.render.vace import VaceGenerator
from hoi_core.render.worker import WindowWorker
from hoi_core.studio.swaps import StudioSwap, inputs_of, render_frames
from support import recipe_of


@pytest.fixture(scope="module")
def dits(bundle):
    return WindowWorker(Renderer.of("random", RECIPE, Bundle.open(bundle)), "cpu")


@pytest.fixture(scope="module")
def draft():
    return WindowWorker(Renderer.of("draft", RECIPE), "cpu")


def frames_of(film):
    return np.stack([filmed.frame for filmed in film])


def windows_run_by(worker, monkeypatch):
    """Fills up with the stage and first frame of every window task."""
    calls, run = [], worker.run
    monkeypatch.setattr(worker, "run", lambda todo: calls.extend((t.stage, t.frames[0]) for _, t in todo) or run(todo))
    return calls


def first_frames_shown_to(generator, monkeypatch):
    shown, condition = [], generator.condition
    monkeypatch.setattr(generator, "condition", lambda *given: shown.append(given[1]) or condition(*given))
    return shown


@pytest.mark.parametrize("frames", [1, 2, 4, 5, 6, 9, 10])
def test_each_frame_comes_once_and_changes_only_in_its_hole(dits, draft, frames):
    swap = StudioSwap(0, frames, 160, 120)
    inputs = swap.inputs(RECIPE)
    for worker in (dits, draft):
        changed = (render_frames(worker, inputs) != frames_of(swap.source)).any(axis=-1)
        assert not changed[swap.holes(inputs.layout) == 0].any()
        assert changed.any(axis=(1, 2)).all()


def test_frames_without_the_object_pass_and_its_return_gets_a_new_key_frame(dits, monkeypatch):
    swap, calls, absent = StudioSwap(0, 14, 160, 120), windows_run_by(dits, monkeypatch), [0, 8, 9, 13]
    film = [replace(shot, product=shot.product & (frame not in absent)) for frame, shot in enumerate(swap.source)]
    result = render_frames(dits, inputs_of(film, swap.product, RECIPE))
    assert [frame for frame, shot in enumerate(film) if np.array_equal(shot.frame, result[frame])] == absent
    assert calls == [("keyframe", 1), ("video", 1), ("video", 5), ("keyframe", 10), ("video", 10)]


def test_a_cut_gets_a_new_key_frame_and_boxes_of_its_own(dits, monkeypatch):
    swap, calls = StudioSwap(0, 8, 160, 120), windows_run_by(dits, monkeypatch)
    film = swap.source[:3] + [replace(shot, product=np.roll(shot.product, 30, axis=1)) for shot in swap.source[3:]]
    inputs = inputs_of(film, swap.product, RECIPE, cuts=[3])
    assert np.allclose(inputs.boxes.smoothed[3:], inputs_of(film[3:], swap.product, RECIPE).boxes.smoothed)
    render_frames(dits, inputs)
    assert calls == [("keyframe", 0), ("video", 0), ("keyframe", 3), ("video", 3)]


def test_each_window_opens_with_the_last_finished_frame(dits, monkeypatch):
    inputs, shown = (
        StudioSwap(0, 9, 160, 120).inputs(RECIPE),
        first_frames_shown_to(dits.generators["video"], monkeypatch),
    )
    result, windows = render_frames(dits, inputs), chain_windows(range(9), 5)
    views = plan_views(inputs.layout.holes.bounds, windows, (120, 160), RECIPE.views)
    for window, view, first_frame in zip(windows, views, shown, strict=True):
        assert np.array_equal(first_frame, view.crop(result[window.start]))


def test_a_task_follows_all_that_it_needs_and_a_chunk_waits_for_no_other_window(dits, folder):
    plan = RenderPlan(dits.renderer, StudioSwap(0, 21, 96, 72).inputs(RECIPE), 0, folder)
    tasks = plan.pending(plan.segments)
    kinds = ["chunk" if isinstance(task, ChunkTask) else task.stage for task in tasks]
    assert kinds == ["keyframe", "video", "video", "chunk", "video", "video", "chunk", "video", "chunk"]
    names = [task.name for task in tasks]
    needed = [[names.index(name) for name in task.needs] for task in tasks]
    assert needed == [[], [0], [1], [0, 1, 2], [2], [4], [2, 4, 5], [5], [5, 7]]

    dits.run([(plan, tasks[0])])
    assert plan.pending(plan.segments) == tasks[1:]


def test_a_window_does_not_depend_on_its_batch(bundle, folder, monkeypatch):
    recipe = build_recipe(RECIPE.dump(), ["views.buckets=[[32, 32]]"])
    worker, sizes = WindowWorker(Renderer.of("", recipe, Bundle.open(bundle)), "cpu"), []
    swaps = [StudioSwap(number, 5, 96, 72).inputs(recipe) for number in range(3)]
    alone = [render_frames(worker, inputs, seed) for seed, inputs in enumerate(swaps)]

    generator, generate = worker.generators["video"], worker.generators["video"].generate
    monkeypatch.setattr(generator, "generate", lambda conds, seeds: sizes.append(len(conds)) or generate(conds, seeds))
    plans = [RenderPlan(worker.renderer, inputs, seed, folder / str(seed)) for seed, inputs in enumerate(swaps)]
    for position in range(2):
        worker.run([(plan, plan.tasks(range(5))[position]) for plan in plans])
    together = [[result for _, _, result in plan.compose(range(5))] for plan in plans]
    assert sizes == [3]
    assert np.abs(np.array(together, int) - alone).max() <= 1


@pytest.mark.parametrize(("frames", "starts"), [(1, [0]), (5, [0]), (6, [0, 4])])
def test_without_the_key_frame_stage_the_video_dit_makes_frame_zero(bundle, folder, monkeypatch, frames, starts):
    bundle.copy(folder / "bundle")
    (folder / "bundle/keyframe/transformer/config.json").unlink()  # that DiT is never loaded
    recipe = build_recipe(RECIPE.dump(), ["use_keyframe=false"])
    worker = WindowWorker(Renderer.of("", recipe, Bundle.open(folder / "bundle")), "cpu")
    swap, calls = StudioSwap(0, frames, 160, 120), windows_run_by(worker, monkeypatch)
    result = render_frames(worker, swap.inputs(recipe))
    assert calls == [("video", start) for start in starts]
    assert (result != frames_of(swap.source)).any(axis=(1, 2, 3)).all()


def test_any_key_frame_generator_combines_with_any_window_generator(bundle, hub, dits, draft, monkeypatch):
    recipe = build_recipe(RECIPE.dump(), [f"vace={{base: {{model: {hub['vace']}}}, steps: 1}}"], RECIPE.dump())
    inputs, opened, digests = StudioSwap(0, 6, 96, 72).inputs(recipe), Bundle.open(bundle), set()
    drafted = render_frames(draft, inputs)
    first_frames = {
        KeyframeGenerator(recipe, opened): render_frames(dits, inputs)[0],
        DraftGenerator(recipe): drafted[0],
    }
    for keyframes, first_frame in first_frames.items():
        for windows in (VideoGenerator(recipe, opened), VaceGenerator(recipe), DraftGenerator(recipe)):
            renderer, is_drawn = Renderer("", windows, keyframes), isinstance(windows, DraftGenerator)
            worker = WindowWorker(renderer, "cpu")
            shown = [] if is_drawn else first_frames_shown_to(worker.generators["video"], monkeypatch)
            result = render_frames(worker, inputs)
            assert np.array_equal(result[0], first_frame)
            assert np.array_equal(result[1:], drafted[1:]) == is_drawn
            if not is_drawn:
                (task,) = RenderPlan(renderer, inputs, 0, bundle).windows_making(range(1, 2))
                assert isinstance(task, WindowTask) and np.array_equal(shown[0], task.view.crop(first_frame))
            digests.add(renderer.digest)
    assert len(digests) == 6


@pytest.mark.parametrize("number", range(3))
def test_finishing_keeps_known_hands_and_leaves_no_seam_whatever_the_view_shows(number):
    swap, wall = StudioSwap(number, 1), (60, 90, 120)
    (shot,), layout, view = swap.source, swap.inputs(RECIPE).layout, View(0, 0, 384, 288, (128, 96))
    source = np.where((shot.hand | shot.product)[..., None], shot.frame, np.uint8(wall))
    result = finish_frame(source, np.full((96, 128, 3), 200, np.uint8), view, layout, 0, RECIPE.paste).astype(int)
    assert np.abs(result - source)[dilate(shot.hand, -3)].max() <= 1
    product = layout.product.draw(layout.boxes[0], swap.scene.view)[..., 3] > 0
    photo = 255 * layout.product.draw(layout.boxes[0], swap.scene.view)[..., :3]
    assert (
        np.abs(result - photo)[dilate(product, -4) & ~dilate(shot.hand, 10)].max() <= RECIPE.paste.photo_within / 2 + 1
    )
    uncovered = shot.product & ~product & ~dilate(shot.hand, 3)
    assert uncovered.sum() > 50
    assert np.abs(result - wall)[uncovered].max() <= 2


@pytest.mark.parametrize("kind", ["close", "union"])
@pytest.mark.parametrize("number", range(3))
def test_finishing_restores_the_label_and_the_wall_but_neither_covers_fingers_nor_brings_back_the_old_object(
    number, kind
):
    swap, recipe = StudioSwap(number, 1), recipe_of("small", f"hole.kind={kind}")
    (source,), (truth,) = swap.source, swap.truth
    layout = swap.truly_placed(swap.inputs(recipe), recipe).layout
    view = View(0, 0, 384, 288, (128, 96))
    plain, fine = (
        finish_frame(source.frame, view.crop(truth.frame), view, layout, 0, way) for way in (Paste(), RECIPE.paste)
    )

    def gain(where):
        return psnr(fine, truth.frame, where) - psnr(plain, truth.frame, where)

    hole = swap.holes(layout)[0]
    assert gain(dilate(truth.product, -4)) > 3
    assert gain((hole > 0.5) & ~dilate(truth.product | source.product | truth.hand | source.hand, 4)) > 0
    assert psnr(fine, truth.frame, dilate(truth.fingers & truth.hand & source.fingers, -3)) > 22
    assert psnr(fine, truth.frame, dilate(source.product & ~truth.product, -1) & ~truth.hand) > 25
    assert np.array_equal(fine[hole == 0], source.frame[hole == 0])


def test_weights_are_freed_with_their_worker(dits):
    worker = WindowWorker(dits.renderer, "cpu")
    transformer = weakref.ref(worker.generators["video"].denoiser.transformer)
    del worker
    gc.collect()
    assert transformer() is None


def test_the_seed_decides_the_result(dits):
    inputs = StudioSwap(0, 5, 160, 120).inputs(RECIPE)
    first, again, other = (render_frames(dits, inputs, seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("number", range(3))
def test_a_draft_leaves_nothing_of_the_old_object_and_keeps_the_fingers(draft, number):
    swap, magenta = StudioSwap(number, 5), (255, 0, 255)
    shots = list(swap.scene.film(Product(Image.new("RGBA", (90, 60), magenta))))
    green = Product(Image.new("RGBA", (40, 90), (0, 255, 0)))
    for shot, frame in zip(shots, render_frames(draft, inputs_of(shots, green, RECIPE)), strict=True):
        assert np.abs(frame.astype(int) - magenta).sum(axis=-1).min() > 120
        assert psnr(frame, shot.frame, dilate(shot.fingers, -4)) > 40
        assert (frame == (0, 255, 0)).all(axis=-1).sum() > 0.4 * shot.product.sum()
