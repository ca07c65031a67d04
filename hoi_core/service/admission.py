"""From a request to a job: its files must be uploads, or lie under a folder that the operator allows."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import IO
from urllib.parse import unquote

import requests
from pydantic import ValidationError

from hoi_core.errors import InputError, explain, reading_input
from hoi_core.media.containers import stated_length
from hoi_core.service.jobs import JobRequest, StoredJob, made_at, new_id
from hoi_core.service.settings import Settings
from hoi_core.store import atomic_write, exists, locate, require_file
from hoi_core.tables.rows import PLACING, ProductRow, VideoRow
from hoi_core.tracking.target import Target

SHORT_SECONDS = 15
WEB = ("http://", "https://")


class NotAllowed(InputError):
    pass


class TooLarge(InputError):
    pass


def admit(request: JobRequest, settings: Settings) -> StoredJob:
    fields = ("video", "mask", "fingers", "keep_mask", "product", "product_mask", "keyframe")
    named = {field: _permitted(name, settings) for field in fields if (name := getattr(request, field)) is not None}
    urls = {field: _fetched(url, settings) if url.startswith(WEB) else url for field, url in named.items()}
    image, image_mask, keyframe = urls.pop("product"), urls.pop("product_mask", None), urls.pop("keyframe", None)
    cells = request.model_dump(include=set(VideoRow.model_fields) - set(VideoRow.paths))
    try:
        video = VideoRow.model_validate({"id": ""} | urls | cells)
    except ValidationError as error:
        raise InputError(explain(error)) from error
    placing = request.model_dump(include=PLACING | {"description"})
    product = ProductRow(id="", image=image, mask=image_mask, box=request.product_box, **placing)
    Target.of(video)  # refuses a request that says two things
    with reading_input():
        require_file(locate(image), "product photo")
        seconds, _ = stated_length(locate(video.video), video.start, video.end)
    job = {"id": new_id("job"), "request": request, "created_at": datetime.now(UTC), "keyframe": keyframe}
    return StoredJob.model_validate(job | {"video": video, "product": product, "is_short": seconds <= SHORT_SECONDS})


def as_root(url: str) -> str:
    """An allowed folder, in the form that names are compared with."""
    path = locate(url)
    return f"{(str(path.resolve()) if isinstance(path, Path) else url).rstrip('/')}/"


def for_clients(reason: str, settings: Settings) -> str:
    """Removes the store's own paths from a reason."""
    return re.sub(rf"({re.escape(str(settings.store))}|{re.escape(str(settings.cache))})/(files/)?", "", reason)


class Upload:
    """A file that may not grow beyond the limit."""

    def __init__(self, file_id: str, file: IO[bytes], limit: int) -> None:
        self.id, self.size, self._file, self._limit = file_id, 0, file, limit

    def check(self, size: int) -> None:
        if size > self._limit:
            raise TooLarge(f"the file is larger than the limit of {self._limit / 1e6:g} MB")

    def write(self, block: bytes) -> None:
        self.check(self.size + len(block))
        self.size += self._file.write(block)


@contextmanager
def new_upload(settings: Settings) -> Iterator[Upload]:
    file_id = new_id("file")
    with atomic_write(settings.upload(file_id)) as partial, partial.open("wb") as file:
        yield (upload := Upload(file_id, file, settings.max_upload_bytes))
        if not upload.size:
            raise InputError("the file is empty")


def _permitted(name: str, settings: Settings) -> str:
    """Resolves an upload's id or an allowed URL. Nothing is opened before this, since that sends a request."""
    if made_at(name, "file"):
        if not exists(settings.upload(name)):
            raise InputError(f"there is no upload {name}; it may have expired")
        return str(settings.upload(name))
    url, decoded = name.removeprefix("file://"), name
    while decoded != (decoded := unquote(decoded)):
        pass
    if name.isprintable() and "::" not in decoded and not re.search(r"(^|[/\\])\.\.($|[/\\;?#])", decoded):
        url = str(Path(url).resolve()) if url.startswith("/") else url  # a link may lead out
        if url.startswith(settings.allowed):
            return url
    raise NotAllowed(f"{name!r} is neither an upload's id nor under a folder that this service may read")


def _fetched(url: str, settings: Settings) -> str:
    """Copies a web file to the uploads. Workers would follow redirects, which may lead anywhere."""
    try:
        with requests.get(url, stream=True, allow_redirects=False, timeout=60) as response:
            if response.status_code != requests.codes.ok:
                redirect = ", a redirect" if response.is_redirect else ""
                raise InputError(f"{url} answered {response.status_code}{redirect}")
            with new_upload(settings) as upload:
                for block in response.iter_content(1 << 20):
                    upload.write(block)
    except requests.RequestException as error:
        raise InputError(f"{url} cannot be fetched: {type(error).__name__}") from error
    return str(settings.upload(upload.id))
