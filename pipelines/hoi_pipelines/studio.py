"""Renders a set of studio clips on Ray, with the table that `hoi prepare` reads."""

import ray
from upath import UPath

from hoi_core.studio.files import TRAINING_COLUMNS, training_row, write_training_clip
from hoi_pipelines.cluster.session import ray_session

CLIPS_PER_TASK = 10


def render_training_set(root: UPath, count: int) -> UPath:
    """Uses the seeds 0 to `count` - 1. Returns the table."""
    with ray_session():
        chunks = (range(first, min(first + CLIPS_PER_TASK, count)) for first in range(0, count, CLIPS_PER_TASK))
        ray.get([ray.remote(_render).remote(seeds, root) for seeds in chunks])
    lines = [TRAINING_COLUMNS, *map(training_row, range(count))]
    (root / "clips.csv").write_text("\n".join(lines) + "\n")
    return root / "clips.csv"


def _render(seeds: range, root: UPath) -> None:
    for seed in seeds:
        write_training_clip(seed, root)
