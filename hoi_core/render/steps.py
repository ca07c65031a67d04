"""The DiTs' work on one appearance of the object: a key frame, then windows, each of which needs the one before."""

from dataclasses import dataclass

from hoi_core.layout.hole import Holes
from hoi_core.layout.view import View, chain_windows, plan_views
from hoi_core.recipe import Stage, Views


@dataclass(frozen=True)
class Step:
    stage: Stage
    frames: range  # what the DiT sees
    view: View

    @property
    def made(self) -> range:
        """A window's first frame was made by the step before."""
        return self.frames if self.stage == "keyframe" else self.frames[1:]


def plan_steps(appearance: range, holes: Holes, settings: Views) -> list[Step]:
    windows = chain_windows(appearance, settings.window)
    views = plan_views(holes.bounds, windows, holes.shape, settings)
    chained = [Step("video", window, view) for window, view in zip(windows, views, strict=True) if len(window) > 1]
    return [Step("keyframe", appearance[:1], views[0]), *chained]
