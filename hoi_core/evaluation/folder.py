"""An evaluation's folder, which may also hold a user's files: only what is provably ours is replaced."""

import logging
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from hoi_core.evaluation.cases import STATE, Case
from hoi_core.evaluation.report import PAGE, SCORES, SUMMARY
from hoi_core.listing import files_under
from hoi_core.reports.ownership import has_own_page, not_ours
from hoi_core.store import content_digest, copy_file, exists, is_file, is_folder, locate, read_json, write_json
from hoi_core.tables.pairs import RESULTS, REVIEW
from hoi_core.tables.pairs import STATE as CATALOG_STATE

log = logging.getLogger(__name__)
VERSION = 1
RECORD = f"{STATE}/evaluation.json"  # marks the folder, and lists the SHA-256 of each photo that was put in it


def check_folder(out: UPath, rendered_roles: list[str]) -> None:
    """Refuses a folder in which an evaluation would replace someone else's page, table or catalog."""
    has_report = [has_own_page(out / PAGE, "evaluation"), _has_own_table(out / SCORES), _has_own_table(out / SUMMARY)]
    for catalog in (out / role for role in rendered_roles):
        if is_folder(catalog / CATALOG_STATE):
            is_ours = any(has_report) or is_folder(out / STATE) or _has_own_objects(catalog)
        else:
            is_ours = not (exists(catalog / RESULTS) or exists(catalog / REVIEW))
        if not is_ours:
            raise not_ours(catalog)


def publish_photos(out: UPath, cases: list[Case]) -> None:
    """Copies each clip's own object to `photos/`. A file there that we did not write stays."""
    ours = set(read_json(out / RECORD, "evaluation", VERSION)["photos"]) if is_file(out / RECORD) else set()
    photos = {path: content_digest(path) for path in (locate(c.pair.product.image) for c in cases if c.task == "self")}
    write_json(out / RECORD, {"version": VERSION, "photos": sorted({*ours, *photos.values()})})
    for photo, digest in photos.items():
        place = out / "photos" / photo.name
        found = content_digest(place) if exists(place) else None
        if found == digest:
            continue
        if not is_file(place.parent) and (found is None or found in ours):
            copy_file(photo, place)
        else:
            log.warning("%s is not this evaluation's, so it stays; that clip's own object is %s", place, photo)


def _has_own_objects(catalog: UPath) -> bool:
    return any("/own " in name for name in files_under(catalog / CATALOG_STATE / "records"))


def _has_own_table(path: UPath) -> bool:
    """Whether one of an evaluation's tables is at `path`. It raises if anything else is."""
    if not exists(path):
        return False
    if is_file(path):
        with suppress(pa.ArrowInvalid):
            schema = pq.read_schema(pa.BufferReader(path.read_bytes()))
            if b"version" in (schema.metadata or {}) and {"task", "role", "method"} <= set(schema.names):
                return True
    raise not_ours(path)
