"""The HTTP service."""

import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, PositiveInt

from hoi_core.errors import InputError
from hoi_core.service.settings import Settings, digest_of, is_loopback
from hoi_jobs.api.arguments import Url, job, output_folder
from hoi_jobs.resolve import Overrides, open_model

if TYPE_CHECKING:
    from hoi_core.render.renderer import Renderer


@job
def serve(
    *,
    model: Url,
    store: Url,
    host: str = "127.0.0.1",
    port: Annotated[int, Field(ge=1, le=65535)] = 8000,
    allow: Sequence[Url] = (),
    max_upload_mb: Annotated[float, Field(ge=0.001)] = 2000,
    max_jobs: PositiveInt = 200,
    keep_hours: Annotated[float, Field(ge=1e-6, le=1e6)] = 168,
    recipe: Url | None = None,
    overrides: Overrides = (),
    cache: Url | None = None,
    on_ready: Callable[[str], None] = print,
) -> None:
    """Runs the HTTP service until it is interrupted. `on_ready` is given its address."""
    parts = open_service(model, store, host, allow, max_upload_mb, max_jobs, keep_hours, recipe, overrides, cache)
    from hoi_pipelines.serve import run_service

    token = os.environ.pop("HOI_TOKEN", None)  # or the embedded Ray's workers would inherit it
    try:
        run_service(*parts, host, port, on_ready)
    finally:
        os.environ.update({"HOI_TOKEN": token} if token else {})


def open_service(
    model: Url,
    store: Url,
    host: str,
    allow: Sequence[Url],
    max_upload_mb: float,
    max_jobs: int,
    keep_hours: float,
    recipe: Url | None,
    overrides: Overrides,
    cache: Url | None,
) -> tuple["Renderer", Settings]:
    from hoi_core.service.admission import as_root

    token = os.environ.get("HOI_TOKEN", "").strip()
    if not token and not is_loopback(host):
        raise InputError(f"--host {host} can be reached from other machines, so set HOI_TOKEN")
    if token and not re.fullmatch(r"[!-~]{16,}", token):
        raise InputError("HOI_TOKEN needs at least 16 ASCII characters and no spaces: try `openssl rand -hex 24`")
    root = output_folder(store)
    settings = Settings(
        store=root,
        cache=output_folder(cache or root / "cache"),
        allowed=tuple(as_root(str(url)) for url in allow),
        max_upload_bytes=round(1e6 * max_upload_mb),
        max_jobs=max_jobs,
        keep_hours=keep_hours,
        token_digest=digest_of(token) if token else None,
    )
    return open_model(model, recipe, overrides), settings
