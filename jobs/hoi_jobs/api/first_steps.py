"""What a new user runs first: the demo on a laptop, and the doctor on a cluster."""

from collections.abc import Sequence

from pydantic import PositiveInt

from hoi_core.errors import InputError
from hoi_core.store import home, locate
from hoi_jobs.api.arguments import Url, job, output_folder
from hoi_jobs.api.results import Diagnosis, JobFailed, Written
from hoi_jobs.resolve import Overrides, open_model, open_recipe


@job
def demo(
    *,
    out: Url = "demo",
    clips: PositiveInt = 200,
    recipe: Url | None = None,
    overrides: Overrides = (),
    cache: Url | None = None,
) -> Written:
    """Trains both DiTs on rendered clips, and returns a page of their swaps."""
    from hoi_core.studio.swaps import HELD_OUT
    from hoi_jobs.demo import demo

    if clips >= HELD_OUT:
        raise InputError(f"--clips must be from 1 to {HELD_OUT - 1}")
    root, chosen = output_folder(out), open_recipe(recipe or "small", overrides)
    return Written(str(demo(root, chosen, clips, output_folder(cache or root / "cache"))))


@job
def doctor(
    *, model: Url | None = None, storage: Sequence[Url] = (), recipe: Url | None = None, overrides: Overrides = ()
) -> Diagnosis:
    """Checks that every node could train the recipe, or tries a `model` on a swap. A failure raises `JobFailed`."""
    from hoi_pipelines.cluster.session import cluster_address
    from hoi_pipelines.doctor import diagnose

    renderer = open_model(model, recipe, overrides) if model else None
    chosen = (
        renderer.recipe if renderer else open_recipe(recipe or ("wan14b" if cluster_address() else "small"), overrides)
    )
    folders = [locate(url) for url in storage]
    out = (folders[0] if folders else home()) / "doctor" / (renderer.digest if renderer else "")
    result = Diagnosis([check._asdict() for check in diagnose(chosen, folders, renderer, out)])
    if failed := sum(check["verdict"] == "fail" for check in result.checks):
        raise JobFailed(f"{failed} of {len(result.checks)} checks failed", result)
    return result
