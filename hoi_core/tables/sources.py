"""The videos or photos that a command is pointed at: a table, a folder, a glob or one file."""

import glob
import logging
import re
from collections import Counter
from pathlib import Path, PurePosixPath

from fsspec.utils import glob_translate
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.listing import files_under
from hoi_core.store import is_file, is_folder
from hoi_core.tables.rows import TABLE_SUFFIXES, ProductRow, VideoRow, read_table

log = logging.getLogger(__name__)
VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".mkv", ".webm", ".flv", ".f4v", ".ts", ".mts", ".m2ts"),
    *(".avi", ".mpg", ".mpeg", ".vob", ".wmv", ".asf", ".ogv", ".mxf"),
}
PHOTO_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".heic", ".heif", ".avif", ".tif", ".tiff", ".bmp", ".gif"}


def list_videos(source: UPath, without: UPath | None = None) -> list[VideoRow]:
    """The rows of a table, or one for each video file. Files under `without`, a catalog's output, are excluded."""
    if _is_table(source):
        return read_table(source, VideoRow)
    return [VideoRow(id=name, video=url) for name, url in _files(source, "video", VIDEO_SUFFIXES, without)]


def list_products(source: UPath, without: UPath | None = None) -> list[ProductRow]:
    if _is_table(source):
        return read_table(source, ProductRow)
    return [ProductRow(id=name, image=url) for name, url in _files(source, "photo", PHOTO_SUFFIXES, without)]


def _is_table(source: UPath) -> bool:
    return source.suffix.lower() in TABLE_SUFFIXES and not is_folder(source)


def _files(source: UPath, what: str, accepted: set[str], without: UPath | None) -> list[tuple[str, str]]:
    """The id and URL of each file. Its id is its path below the folder, without the suffix."""
    if is_folder(source):
        folder, names = source, _listed(source, None, accepted)
    elif is_file(source):
        return [(source.stem, str(source))]
    elif glob.has_magic(source.path):
        folder = next(parent for parent in source.parents if not glob.has_magic(parent.path) or is_folder(parent))
        names = _matches(folder, source.path.removeprefix(folder.path).lstrip("/"), accepted)
    else:
        raise InputError(f"{source} does not exist")

    if without:
        inside, excluded = (f"{str(path.resolve()).rstrip('/')}/" for path in (folder, without))
        if inside.startswith(excluded):
            raise InputError(f"the {what}s in {folder} lie in the output folder: choose another --out")
        names = [name for name in names if not f"{inside}{name}".startswith(excluded)]
    suffixes = {
        name: PurePosixPath(name).suffix
        for name in sorted(names)
        if not any(part.startswith((".", "__MACOSX")) for part in name.split("/"))
    }
    if others := Counter(suffix.lower() for suffix in suffixes.values() if suffix.lower() not in accepted):
        log.info("not taken for %ss: %s", what, ", ".join(f"{n} *{suffix}" for suffix, n in others.most_common()))
    stems = {name: name.removesuffix(suffix) for name, suffix in suffixes.items() if suffix.lower() in accepted}
    if not stems:
        raise InputError(f"{source} has no {what} files ({', '.join(sorted(accepted))})")
    base, uses = str(folder).rstrip("/"), Counter([*stems, *stems.values()])
    if without and (clashes := [name for name, stem in stems.items() if uses[stem] > 1]):
        # An id that changed when a file of the same stem appeared would have all its pairs rendered again.
        raise InputError(f"{' and '.join(clashes[:2])} in {folder} would share an id: rename one, or give a table")
    return [(name if uses[stem] > 1 else stem, f"{base}/{name}") for name, stem in stems.items()]


def _matches(folder: UPath, pattern: str, accepted: set[str]) -> list[str]:
    """The files that match a glob, ignoring case, since cameras write `.MP4`."""
    depth = None if "**" in pattern else pattern.count("/") + 1
    matcher = re.compile(glob_translate(pattern), re.IGNORECASE)
    return [name for name in _listed(folder, depth, accepted) if matcher.match(name)]


def _listed(folder: UPath, depth: int | None, accepted: set[str]) -> list[str]:
    """Lists the files. A dead link that is no input file by its name may be a folder of them, whose mount is gone."""
    names = files_under(folder, depth)
    for path in (Path(str(folder), name) for name in names if isinstance(folder, Path)):
        if (
            path.suffix.lower() not in accepted
            and not path.name.startswith(".")
            and path.is_symlink()
            and not path.exists()
        ):
            raise InputError(f"{path} is a link to {path.readlink()}, which is not there: mount it, or remove the link")
    return names
