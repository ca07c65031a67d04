"""Tells our pages from a user's files of the same name."""

from upath import UPath

from hoi_core.errors import InputError
from hoi_core.store import exists, is_file


def has_own_page(path: UPath, title: str) -> bool:
    """Whether our page with this title is at `path`. It raises if anything else is."""
    if not exists(path):
        return False
    if is_file(path) and f"<title>idit-hoi {title}</title>".encode() in path.fs.cat_file(path.path, start=0, end=512):
        return True
    raise not_ours(path)


def not_ours(path: UPath) -> InputError:
    return InputError(f"{path} is not this command's own, and would be replaced: move it, or choose another --out")
