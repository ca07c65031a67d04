"""Tells our pages and videos from a user's files of the same name."""

from contextlib import suppress

from upath import UPath

from hoi_core.errors import InputError
from hoi_core.media.containers import open_container
from hoi_core.store import exists, is_file


def has_own_page(path: UPath, title: str) -> bool:
    """Whether our page with this title is at `path`. It raises if anything else is."""
    if not exists(path):
        return False
    if is_file(path) and f"<title>idit-hoi {title}</title>".encode() in path.fs.cat_file(path.path, start=0, end=512):
        return True
    raise not_ours(path)


def is_own_video(path: UPath, notice: str) -> bool:
    """Whether the file at `path` is a video whose comment begins with `notice`, or is empty, as `mktemp` leaves it."""
    with suppress(InputError), open_container(path, "output") as container:
        return container.metadata.get("comment", "").startswith(notice)
    return not path.stat().st_size


def not_ours(path: UPath) -> InputError:
    return InputError(f"{path} is not this command's own, and would be replaced: move it, or choose another --out")
