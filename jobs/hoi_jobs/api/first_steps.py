"""What a new user runs first: the demo on a laptop, and the doctor on a cluster."""

from collections.abc import Sequence

from pydantic import PositiveInt

from hoi_core.errors import InputError
from hoi_core.store import locate
from hoi_jobs.api.arguments import Url, job, output_folder
from hoi_jobs.api.results import Diagnosis, JobFailed, Written
from hoi_jobs.resolve import Overrides, open_recipe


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
def doctor(*, storage: Sequence[Url] = (), recipe: Url | None = None, overrides: Overrides = ()) -> Diagnosis:
    """Checks that every node could run the recipe. It raises `JobFailed` if a check fails."""
    from hoi_pipelines.cluster.session import cluster_address
    from hoi_pipelines.doctor import diagnose

    chosen = open_recipe(recipe or ("wan14b" if cluster_address() else "small"), overrides)
    result = Diagnosis([check._asdict() for check in diagnose(chosen, [locate(url) for url in storage])])
    if failed := sum(check["verdict"] == "fail" for check in result.checks):
        raise JobFailed(f"{failed} of {len(result.checks)} checks failed", result)
    return result
