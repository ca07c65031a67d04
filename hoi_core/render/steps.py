"""The DiTs' work on one appearance of the object: a key frame, then windows, each of which needs the one before."""

from dataclasses import dataclass

from hoi_core.layout.hole import Holes
from hoi_core.layout.view import View, chain_windows, plan_views
from hoi_core.recipe import Stage, Views


@dataclass(frozen=True)
class WindowTask:
    stage: Stage
    frames: range  # what the DiT sees
    view: View
    is_chained: bool  # its first frame was made by the step before

    @property
    def made(self) -> range:
        return self.frames[self.is_chained :]


def plan_steps(appearance: range, holes: Holes, settings: Views, with_keyframe: bool = True) -> list[WindowTask]:
    windows = chain_windows(appearance, settings.window)
    views = plan_views(holes.bounds, windows, holes.shape, settings)
    steps = [
        WindowTask("video", window, view, is_chained=with_keyframe or window.start > appearance.start)
        for window, view in zip(windows, views, strict=True)
    ]
    opening = [WindowTask("keyframe", appearance[:1], views[0], is_chained=False)] * with_keyframe
    return [step for step in (*opening, *steps) if step.made]
