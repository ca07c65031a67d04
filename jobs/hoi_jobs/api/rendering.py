"""One track, one swap, and a catalog of them."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from hoi_core.errors import InputError
from hoi_core.store import home, locate
from hoi_core.tables.rows import PairRow, ProductRow, VideoRow, read_table
from hoi_core.tables.values import BoxCell, Centimetres, Corrections, PointCell, Scale, ShiftCell
from hoi_jobs.api.arguments import Url, job, output, output_folder
from hoi_jobs.api.results import Catalogued, JobFailed, Written
from hoi_jobs.resolve import Overrides, open_model, open_recipe


@job
def reenact(
    video: Url,
    product: Url,
    *,
    model: Url,
    out: Url,
    box: BoxCell = None,
    point: PointCell = None,
    mask: Url | None = None,
    text: str | None = None,
    at: NonNegativeFloat | None = None,
    corrections: Corrections = (),
    start: NonNegativeFloat = 0.0,
    end: NonNegativeFloat | None = None,
    scale: Scale = 1.0,
    rotate: float = 0.0,
    height_cm: Centimetres = None,
    object_height_cm: Centimetres = None,
    shift: ShiftCell = None,
    keyframe: Url | None = None,
    description: str | None = None,
    seed: int = 0,
    audio: Url = "keep",
    product_box: BoxCell = None,
    fingers: Url | None = None,
    keep: Url | None = None,
    overwrite: bool = False,
    recipe: Url | None = None,
    overrides: Overrides = (),
    cache: Url | None = None,
) -> Written:
    """Puts a product in the hand in one video, in this process."""
    from hoi_core.render.reenact import Swap, reenact

    cells = {"box": box, "point": point, "text": text, "at": at, "corrections": corrections}
    urls = {"video": video, "mask": mask, "fingers": fingers, "keep_mask": keep}
    photo = {"id": "", "image": str(locate(product)), "box": product_box, "description": description}
    placing = {"scale": scale, "rotate": rotate, "height_cm": height_cm, "shift": shift}
    swap = Swap(
        _video_row(urls, cells | {"object_height_cm": object_height_cm}, start, end),
        ProductRow.model_validate(photo | placing),
        seed,
        "keep" if audio == "keep" else "drop" if audio == "drop" else locate(audio),
        str(locate(keyframe)) if keyframe else None,
    )
    tracks, result = output_folder(cache or home() / "cache"), output(out)
    reenact(swap, open_model(model, recipe, overrides), tracks, result, overwrite)
    return Written(str(result))


@job
def track(
    video: Url,
    *,
    out: Url,
    box: BoxCell = None,
    point: PointCell = None,
    mask: Url | None = None,
    text: str | None = None,
    at: NonNegativeFloat | None = None,
    corrections: Corrections = (),
    start: NonNegativeFloat = 0.0,
    end: NonNegativeFloat | None = None,
    hands: bool = False,
    overwrite: bool = False,
    recipe: Url | None = None,
    overrides: Overrides = (),
    cache: Url | None = None,
) -> Written:
    """Writes the held object's masks as numbered PNGs, with a preview."""
    from hoi_core.render.track_export import export_track

    cells = {"box": box, "point": point, "text": text, "at": at, "corrections": corrections}
    row = _video_row({"video": video, "mask": mask}, cells, start, end)
    tracks, folder = output_folder(cache or home() / "cache"), output_folder(out)
    export_track(row, open_recipe(recipe or "small", overrides).tracking, tracks, folder, hands, overwrite)
    return Written(str(folder))


def _video_row(urls: Mapping[str, Url | None], cells: Mapping[str, Any], start: float, end: float | None) -> VideoRow:
    if end is not None and end <= start:
        raise InputError(f"--end {end:g} is not after --start {start:g}")
    files = {name: str(locate(url)) for name, url in urls.items() if url}
    return VideoRow.model_validate({"id": "", "start": start, "end": end, **cells, **files})


@job
def catalog(
    videos: Url,
    products: Url,
    *,
    model: Url,
    out: Url,
    pairs: Url | None = None,
    limit: PositiveInt | None = None,
    max_gpu_hours: PositiveFloat | None = None,
    keyframes_only: bool = False,
    dry_run: bool = False,
    refresh: Literal["all"] | None = None,
    prune: bool = False,
    confirm_prune: NonNegativeInt | None = None,
    recipe: Url | None = None,
    overrides: Overrides = (),
    cache: Url | None = None,
) -> Catalogued:
    """Puts every product in every video. A rerun does what changed."""
    from hoi_core.tables.pairs import RESULTS, STATE, list_pairs
    from hoi_core.tables.sources import list_products, list_videos

    if confirm_prune is not None and not prune:
        raise InputError("--confirm-prune needs --prune")
    root = output_folder(out)
    tracks = output_folder(cache or root / STATE / "cache")
    rows = list_videos(locate(videos), root), list_products(locate(products), root)
    listed = list_pairs(*rows, read_table(locate(pairs), PairRow) if pairs else None)
    from hoi_core.catalog import estimate
    from hoi_core.catalog.folder import Folder
    from hoi_core.catalog.plan import Request

    opened = open_model(model, recipe, overrides)
    options: dict[str, Any] = {"confirm_prune": confirm_prune, "keyframes_only": keyframes_only}
    request = Request(listed, opened, Folder(root), tracks, limit, max_gpu_hours, bool(refresh), prune, **options)
    if dry_run:
        tally, lines = estimate.dry_run(request)
        return Catalogued(*tally, text="\n".join(lines))
    from hoi_pipelines.catalog import catalog

    result = Catalogued(*catalog(request)[0], results=str(root / RESULTS))
    if result.counts["failed"] == len(listed):
        raise JobFailed("every pair failed", result)
    return result
