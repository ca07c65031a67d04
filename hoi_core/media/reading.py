"""Opens users' files so that a fault of the file and a failure of its store stay apart."""

from pathlib import Path
from typing import IO

from upath import UPath

from hoi_core.errors import InputError
from hoi_core.store import require_file


def open_file(path: UPath, what: str) -> IO[bytes]:
    """A store is not asked first whether the file exists: fsspec answers no when the connection is down."""
    if isinstance(path, Path):
        require_file(path, what)
    try:
        return path.open("rb")
    except FileNotFoundError as error:
        raise InputError(f"{what} {path} {'is a folder' if path.is_dir() else 'does not exist'}") from error
    except PermissionError as error:
        if isinstance(path, Path):
            raise InputError(f"{what} {path} cannot be read: permission denied") from error
        raise


def read_file(path: UPath, what: str) -> bytes:
    with open_file(path, what) as reader:
        content = reader.read()
    if not content:
        raise InputError(f"{what} {path} is empty")
    return content
