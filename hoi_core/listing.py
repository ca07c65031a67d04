"""Lists a store's files, and detects changes to them without reading them."""

import hashlib
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from upath import UPath

from hoi_core.errors import InputError
from hoi_core.store import (
    OBJECT_STORES,
    atomic_write,
    content_digest,
    download_files,
    exists,
    fingerprint,
    locate,
    remove_file,
)

# Metadata that changes with a file's content. `created` is a local file's ctime, which no copy can preserve.
MARKS = ("ETag", "etag", "generation", "LastModified", "Last-Modified", "last_modified", "mtime", "created")
MAX_REQUESTS = 32
LARGE_FILE_BYTES = 1 << 26  # bytes
SAMPLES, SAMPLE_BYTES = 256, 4096


class FileVersion(NamedTuple):
    size: int
    mark: str | None  # a hash of its metadata; None if the file is missing or has no MARKS, so that it must be read


def files_under(folder: UPath, depth: int | None = None) -> list[str]:
    """The relative paths of the files below `folder`, from a fresh listing; none if it does not exist."""
    if isinstance(folder, Path):
        return list(_walk(str(folder), depth))
    return list(_remote_sizes(folder, depth))


def sizes_under(folder: UPath) -> dict[str, int]:
    """The size in bytes of each file below `folder`, by relative path."""
    if isinstance(folder, Path):
        paths = {name: Path(folder, name) for name in files_under(folder)}
        return {name: path.stat().st_size for name, path in paths.items() if path.exists()}
    return _remote_sizes(folder, None)


def remove_folder(folder: UPath) -> None:
    """Deletes a folder with all in it. fsspec's `rm` would take the brackets of `run[1]` for a glob."""
    if isinstance(folder, Path):
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)
        return
    with ThreadPoolExecutor(MAX_REQUESTS) as pool:
        list(pool.map(remove_file, [folder / name for name in files_under(folder)]))


@contextmanager
def local_folder(folder: UPath) -> Iterator[Path]:
    """The folder itself if it is local, else a temporary copy."""
    if isinstance(folder, Path):
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        download_files(folder, files_under(folder), Path(copy))
        yield Path(copy)


def remove_partial_files(folder: UPath, but: str) -> None:
    """Deletes the temporary files of killed `atomic_write`s, except under `but`. An object store never has any."""
    if isinstance(folder, Path):
        for name in files_under(folder):
            if re.search(r"(^|/)\.[0-9a-f]{32}\.partial$", name) and not name.startswith(but):
                (folder / name).unlink(missing_ok=True)


def _remote_sizes(folder: UPath, depth: int | None) -> dict[str, int]:
    """Lists a remote tree. Where fsspec's `find` goes folder by folder, it takes one that fails for empty."""

    def walk(path: str, levels: float) -> Iterator[dict[str, Any]]:
        with suppress(FileNotFoundError):
            for info in folder.fs.ls(path, detail=True):
                if info["type"] != "directory":
                    yield info
                elif levels > 1 and info["name"].rstrip("/") != path.rstrip("/"):
                    yield from walk(info["name"], levels - 1)

    folder.fs.invalidate_cache()
    is_flat = depth is None and folder.protocol in OBJECT_STORES  # one paged listing has it all
    found = folder.fs.find(folder.path, detail=True).values() if is_flat else walk(folder.path, depth or math.inf)
    prefix = f"{folder.path.rstrip('/')}/"
    return {
        info["name"].removeprefix(prefix): info["size"]
        for info in found
        if info["name"].startswith(prefix) and not info["name"].endswith("/")
    }


def _walk(root: str, depth: int | None) -> Iterable[str]:
    """Lists a local tree. fsspec would not follow symlinks, and would silently skip unreadable folders."""

    def refuse(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise InputError(f"cannot list {error.filename}: {error.strerror}")

    visited = set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        visited.add(Path(folder).resolve())
        below = Path(folder).relative_to(root)
        yield from ((below / name).as_posix() for name in names)
        if depth is not None and len(below.parts) + 1 >= depth:
            subfolders.clear()
        visible = sorted(name for name in subfolders if not name.startswith((".", "lost+found")))
        subfolders[:] = [name for name in visible if Path(folder, name).resolve() not in visited]


def file_versions(urls: Iterable[str]) -> dict[str, FileVersion]:
    """The size and version mark of each file, or folder of files."""
    urls = list(urls)
    with ThreadPoolExecutor(MAX_REQUESTS if any("://" in url for url in urls) else 1) as pool:
        return dict(zip(urls, pool.map(_stamp, urls), strict=True))


def cached_digest(path: UPath, what: str, cache: UPath) -> str:
    """`content_digest`, cached for large files, since a table may name one for hundreds of ranges."""
    stamp = _stamp(str(path))
    if not stamp.mark or stamp.size < LARGE_FILE_BYTES:
        return content_digest(path, what)
    entry = cache / "digests" / fingerprint(str(path), stamp)
    if not exists(entry):
        with atomic_write(entry) as partial:
            partial.write_text(content_digest(path, what))
    return entry.read_text()


def sampled_digest(path: UPath) -> str:
    """SHA-256 of a small file, or of evenly spaced samples of a large one."""
    if (size := path.stat().st_size) < LARGE_FILE_BYTES:
        return content_digest(path)
    starts = [(size - SAMPLE_BYTES) * index // (SAMPLES - 1) for index in range(SAMPLES)]
    ends = [start + SAMPLE_BYTES for start in starts]
    samples = path.fs.cat_ranges([path.path] * SAMPLES, starts, ends, on_error="raise")
    return hashlib.sha256(b"".join(samples)).hexdigest()


def _stamp(url: str) -> FileVersion:
    try:
        path = locate(url)
        path.fs.invalidate_cache(path.path)
        info = path.fs.info(path.path)
        files = path.fs.ls(path.path, detail=True) if info["type"] == "directory" else [info]
    except (InputError, OSError):  # whatever reads the file will report it
        return FileVersion(0, None)
    marks = {file["name"]: [file["size"], *(str(file[name]) for name in MARKS if name in file)] for file in files}
    has_versions = all(len(mark) > 1 for mark in marks.values())
    return FileVersion(sum(file["size"] or 0 for file in files), fingerprint(marks) if has_versions else None)
