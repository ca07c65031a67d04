"""Files on any fsspec store: addressing, atomic writes, digests and format versions."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock
from upath import UPath

from hoi_core.errors import FormatError, InputError, UnreadableFile

OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "abfs", "abfss", "az")


def locate(url: str | os.PathLike[str] | UPath) -> UPath:
    """Makes a path or URL absolute, so that it means the same in any process, whatever its working folder."""
    try:
        path = UPath(url)
        if path.protocol in OBJECT_STORES:  # a cached listing would hide what other workers write
            path = UPath(path, use_listings_cache=False)
        _ = path.fs
    except (ValueError, ImportError) as error:
        raise InputError(f"cannot open {url}: {error}") from error
    return path.expanduser().absolute() if isinstance(path, Path) else path


def info_of(path: UPath) -> dict[str, Any] | None:
    """A path's `type` and `size`, or None if nothing is there. fsspec's own probes say no when a store fails."""
    try:
        with _naming_web_errors(path):
            return dict(path.fs.info(path.path))
    except (FileNotFoundError, NotADirectoryError):
        return None


@contextmanager
def _naming_web_errors(path: UPath) -> Iterator[None]:
    """Gives the cause for a web address that cannot be had. fsspec reports a 503 or a dead host as a missing file."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        is_missing = isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) in (404, 410)
        if path.protocol not in ("http", "https") or is_missing or isinstance(error, InputError):
            raise
        raise UnreadableFile(f"{path} cannot be had: {str(cause) or type(cause).__name__}") from error


def exists(path: UPath) -> bool:
    return info_of(path) is not None


def is_file(path: UPath) -> bool:
    return (info_of(path) or {}).get("type") == "file"


def is_folder(path: UPath) -> bool:
    return (info_of(path) or {}).get("type") == "directory"


def require_file(path: UPath, what: str) -> None:
    if not is_file(path):
        raise InputError(f"{what} {path} {'is a folder' if is_folder(path) else 'does not exist'}")


def open_file(path: UPath, what: str) -> IO[bytes]:
    """Opens a file to read. A store is not asked first whether it exists, which would cost another request."""
    if isinstance(path, Path):
        require_file(path, what)
    try:
        with _naming_web_errors(path):
            return path.open("rb")
    except FileNotFoundError as error:
        raise InputError(f"{what} {path} {'is a folder' if is_folder(path) else 'does not exist'}") from error
    except PermissionError as error:
        if isinstance(path, Path):
            raise InputError(f"{what} {path} cannot be read: permission denied") from error
        raise


def read_file(path: UPath, what: str) -> bytes:
    with open_file(path, what) as reader, _naming_web_errors(path):
        content = reader.read()
    if not content:
        raise InputError(f"{what} {path} is empty")
    return content


def nearest_existing(path: UPath) -> UPath:
    return next(each for each in (path, *path.parents) if exists(each))


def require_folder(folder: UPath) -> UPath:
    """Returns `folder`, or raises if it is local and could not be written to. Nothing is created."""
    if isinstance(folder, Path):
        existing = nearest_existing(folder)
        if not existing.is_dir() or not os.access(str(existing), os.W_OK):
            raise InputError(f"cannot write to {folder}: {existing} is not a writable folder")
    return folder


@contextmanager
def atomic_write(destination: UPath) -> Iterator[Path]:
    """Yields a temporary local path, which replaces `destination` atomically if the block succeeds."""
    if isinstance(destination, Path):
        destination.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(destination.parent, f".{uuid.uuid4().hex}.partial")
        try:
            yield partial
            with partial.open("rb") as written:
                os.fsync(written.fileno())  # or a host's crash could keep the name and lose the content
            partial.replace(destination)
        finally:
            partial.unlink(missing_ok=True)
    else:
        with tempfile.TemporaryDirectory() as folder:
            partial = Path(folder, "partial")
            yield partial
            destination.fs.put_file(str(partial), destination.path)


def write_json(destination: UPath, content: dict[str, Any]) -> None:
    with atomic_write(destination) as partial:
        partial.write_text(json.dumps(content, indent=1))


def check_version(found: object, supported: int, what: str) -> None:
    if found not in range(1, supported + 1):
        raise FormatError(f"{what} has format version {found}, and this release reads {supported}: upgrade idit-hoi")


def read_json(path: UPath, what: str, version: int) -> dict[str, Any]:
    """Reads the versioned JSON file that describes a stored `what`. It is written last, as the commit marker."""
    if not is_file(path):
        raise InputError(f"{path.parent} is not a {what}: it has no {path.name}")
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        raise FormatError(f"{path} is damaged: {error}") from error
    check_version(content.get("version"), version, f"{what} {path.parent}")
    return content


def remove_file(path: UPath) -> None:
    """Deletes one file, if it is there. `unlink` would take the brackets of `run[1]` for a glob."""
    with suppress(FileNotFoundError):
        path.fs.rm_file(path.path)


def copy_file(source: UPath, destination: UPath) -> None:
    with source.open("rb") as reader, atomic_write(destination) as partial, partial.open("wb") as writer:
        shutil.copyfileobj(reader, writer)


def download_files(folder: UPath, names: Iterable[str], copy: Path) -> None:
    """Copies a folder's files to a local one, by name: fsspec's `get` would take `run[1]` for a glob."""
    for name in names:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        folder.fs.get_file((folder / name).path, str(copy / name))


def cached_copy(key: str, download: Callable[[Path], object]) -> Path:
    """A cached folder under `home()`, which `download` fills the first time: a full-size bundle is some 60 GB."""
    copy = Path(str(home()), "bundles", key)
    copy.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{copy}.lock"):
        if not copy.exists():
            with tempfile.TemporaryDirectory(dir=copy.parent) as scratch:
                download(Path(scratch, "copy"))
                Path(scratch, "copy").rename(copy)
    return copy


def content_digest(path: UPath, what: str = "file") -> str:
    """SHA-256 of a file, or of the names and contents of a folder's files."""
    if is_folder(path):
        return fingerprint({child.name: content_digest(child) for child in path.iterdir() if is_file(child)})
    digest = hashlib.sha256()
    with open_file(path, what) as reader, _naming_web_errors(path):
        while block := reader.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def fingerprint(*settings: Any) -> str:
    """A short stable hash of JSON-like values."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:24]


def seed_from(*parts: Any) -> int:
    """A 60-bit seed that depends on nothing but `parts`."""
    return int(fingerprint(*parts)[:15], 16)


def home() -> UPath:
    """Where this user's tracks, copies of bundles and local MLflow data live."""
    return locate(os.environ.get("HOI_HOME") or "~/.idit-hoi")
