"""The videos that a command is pointed at: a table, a folder, a glob or one file."""

import glob
import logging
import re
from collections import Counter
from collections.abc import Sequence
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


def list_videos(source: UPath, outputs: Sequence[UPath] = ()) -> list[VideoRow]:
    """A file's id is its path below the folder, without the suffix. What lies in `outputs` is ours, and no input."""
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

    base = str(folder).rstrip("/")
    datasets = [name.removesuffix("dataset.json") for name in names if name.endswith("/dataset.json")]
    below = [str(output).rstrip("/") for output in outputs if str(output).startswith(f"{base}/")]
    ours = (*(f"{base}/{name}" for name in datasets), *(f"{output}/" for output in below if output != base))
    paths = [PurePosixPath(name) for name in sorted(names) if not f"{base}/{name}".startswith(ours)]
    paths = [path for path in paths if not any(part.startswith((".", "__MACOSX")) for part in path.parts)]
    videos = [path for path in paths if path.suffix.lower() in VIDEO_SUFFIXES]
    if others := Counter(
        path.suffix.lower() or "no suffix" for path in paths if path.suffix.lower() not in VIDEO_SUFFIXES
    ):
        log.info("not taken for videos: %s", ", ".join(f"{count} {suffix}" for suffix, count in others.most_common()))
    if not videos:
        raise InputError(f"{source} has no video files ({', '.join(sorted(VIDEO_SUFFIXES))})")
    taken = Counter(name for path in videos for name in (path, path.with_suffix("")))
    return [
        VideoRow(id=str(path if taken[path.with_suffix("")] > 1 else path.with_suffix("")), video=f"{base}/{path}")
        for path in videos
    ]


def _matches(folder: UPath, pattern: str) -> list[str]:
    """Cameras write `.MP4`, so a pattern's case does not count."""
    depth = None if "**" in pattern else pattern.count("/") + 1
    matcher = re.compile(glob_translate(pattern), re.IGNORECASE)
    return [name for name in files_under(folder, depth) if matcher.match(name)]
