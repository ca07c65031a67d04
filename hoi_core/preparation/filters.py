"""Which frames of a track are fit to train on."""

from collections.abc import Iterable

import numpy as np

from hoi_core.arrays import Mask
from hoi_core.errors import TaskError
from hoi_core.layout.geometry import runs
from hoi_core.recipe import Recipe
from hoi_core.tracking.reid import jumps
from hoi_core.tracking.sam import bounding_rect

SCENERY = 0.7  # share of the frame beyond which a mask has spilled over the scene
SIZE_JUMP = 3  # times the area, from one frame to the next


def usable_runs(masks: Iterable[Mask], recipe: Recipe, fps: float, is_given: bool) -> list[range]:
    """Stretches of at least a window in which the object is tracked and large enough. Given masks cannot be lost."""
    measured = np.array([(mask.mean(), *bounding_rect(mask)) for mask in masks])
    areas, window = measured[:, 0], recipe.window_span(fps)
    seen = runs(areas > 0)
    if (longest := max(map(len, seen), default=0)) < window:
        raise TaskError(
            "lost track", f"the object is in view for at most {longest} frames in a row; a window is {window}"
        )
    leaps = 1 + np.flatnonzero(np.maximum(areas[1:], areas[:-1]) > SIZE_JUMP * np.minimum(areas[1:], areas[:-1]))
    tracked = seen if is_given else runs((areas > 0) & (areas < SCENERY), [*jumps(measured[:, 1:]), *leaps.tolist()])
    if not (whole := [run for run in tracked if len(run) >= window]):
        raise TaskError("lost track", f"the mask jumps or spills over the scene in every window of {window} frames")
    sizes = [float(np.median(areas[run])) for run in whole]
    if max(sizes) < (least := recipe.clips.least_area):
        raise TaskError(
            "tiny object", f"the object covers {max(sizes):.3%} of the frame; clips.least_area asks for {least:.3%}"
        )
    return [run for run, size in zip(whole, sizes, strict=True) if size >= least]
