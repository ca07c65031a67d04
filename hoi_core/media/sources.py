"""The videos that a command is pointed at: a table, a folder, a glob or one file."""

import glob
import logging
import re
from collections import Counter
from pathlib import PurePosixPath

from fsspec.utils import glob_translate
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.listing import files_under
from hoi_core.media.tables import TABLE_SUFFIXES, VideoRow, read_video_table

log = logging.getLogger(__name__)
VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".mkv", ".webm", ".flv", ".f4v", ".ts", ".mts", ".m2ts"),
    *(".avi", ".mpg", ".mpeg", ".vob", ".wmv", ".asf", ".ogv", ".mxf"),
}


def list_videos(source: UPath) -> list[VideoRow]:
    """A file's id is its path below the folder, without the suffix."""
    if source.is_dir():
        folder, names = source, files_under(source)
    elif source.suffix.lower() in TABLE_SUFFIXES:
        return read_video_table(source)
    elif source.is_file():
        return [VideoRow(id=source.stem, video=str(source))]
    elif glob.has_magic(source.path):
        folder = next(parent for parent in source.parents if not glob.has_magic(parent.path) or parent.is_dir())
        names = _matches(folder, source.path.removeprefix(folder.path).lstrip("/"))
    else:
        raise InputError(f"{source} does not exist")

    suffixes = {
        name: PurePosixPath(name).suffix
        for name in sorted(names)
        if not any(part.startswith((".", "__MACOSX")) for part in name.split("/"))
    }
    if others := Counter(suffix.lower() for suffix in suffixes.values() if suffix.lower() not in VIDEO_SUFFIXES):
        log.info("not taken for videos: %s", ", ".join(f"{n} *{suffix}" for suffix, n in others.most_common()))
    stems = {name: name.removesuffix(suffix) for name, suffix in suffixes.items() if suffix.lower() in VIDEO_SUFFIXES}
    if not stems:
        raise InputError(f"{source} has no video files ({', '.join(sorted(VIDEO_SUFFIXES))})")
    base, taken = str(folder).rstrip("/"), Counter([*stems, *stems.values()])
    return [VideoRow(id=name if taken[stem] > 1 else stem, video=f"{base}/{name}") for name, stem in stems.items()]


def _matches(folder: UPath, pattern: str) -> list[str]:
    """Cameras write `.MP4`, so a pattern's case does not count."""
    depth = None if "**" in pattern else pattern.count("/") + 1
    matcher = re.compile(glob_translate(pattern), re.IGNORECASE)
    return [name for name in files_under(folder, depth) if matcher.match(name)]
