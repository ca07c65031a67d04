"""Tells a lost mount from deleted recordings, so that no dataset is committed without most of its clips."""

import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from upath import UPath

from hoi_core.dataset.manifest import Manifest, latest_version, read_manifest, read_sources
from hoi_core.listing import MAX_REQUESTS
from hoi_core.preparation.items import Item
from hoi_core.store import atomic_write, is_file, is_folder, locate

MISSING, CONFIRMED = "missing-clips.txt", "deleted-clips.txt"
FEW, SHARE = 5, 0.05


def refusal_over_missing(root: UPath, source: UPath | None, items: list[Item], manifest: Manifest) -> str | None:
    """Why `manifest` must not become the latest version, if so. `source` is what the clips were listed from."""
    before = read_manifest(root, latest_version(root)) if is_file(root / "dataset.json") else None
    known = {one.video for one in before.rejected if one.kind == "unreadable"} if before else set()
    missing = [one.video for one in manifest.rejected if one.kind == "unreadable" and one.video not in known]
    unlisted = _unlisted(root, source, before, items, manifest) if before and source else []
    confirmed = (root / CONFIRMED).read_bytes().splitlines() if is_file(root / CONFIRMED) else []
    accepted = set(map(os.fsdecode, confirmed))
    missing, inputs = [url for url in (*missing, *unlisted) if url not in accepted], len(items) + len(unlisted)
    emptied = Counter(folder for url in set(missing) if (folder := _emptied_folder_above(url)))
    if lost := [folder for folder, count in emptied.items() if count > 1 or not folder.exists()]:
        cause = f"{min(lost)} is empty or leads nowhere, as when a mount is lost"
    elif len(missing) > max(min(FEW, inputs / 2), SHARE * inputs, 1):
        cause = "that is too many to pass over, as when a mount is lost"
    else:
        return None
    with atomic_write(root / MISSING) as partial:
        partial.write_bytes(b"".join(os.fsencode(url) + b"\n" for url in sorted({*missing, *accepted})))
    return (
        f"{len(missing)} of {inputs} clips are missing or unreadable, such as {min(missing)}; {cause} "
        f"(if they are gone for good, rename {root / MISSING} to {CONFIRMED})"
    )


def _unlisted(root: UPath, source: UPath, before: Manifest, items: list[Item], manifest: Manifest) -> list[str]:
    """The videos of the last version that have vanished from the listed folder, and were not just renamed."""
    prefix = f"{str(source).rstrip('/')}/" if is_folder(source) else re.split(r"[*?\[]", str(source))[0]
    present = {name for item in items for name in (item.row.video, item.source)}
    shards, sources = {s.key for clip in manifest.clips for s in clip.shards}, read_sources(root, latest_version(root))
    urls = [
        clip.video
        for clip in before.clips
        if clip.video.startswith(prefix)
        and present.isdisjoint({clip.video, sources.get(clip.id)})
        and clip.shards[0].key not in shards
    ]
    with ThreadPoolExecutor(MAX_REQUESTS) as pool:
        return [url for url, found in zip(urls, pool.map(is_file, map(locate, urls)), strict=True) if not found]


def _emptied_folder_above(url: str) -> Path | None:
    """The empty folder, or the dangling link to a folder, at which a missing file's path ends."""
    if "://" in url:
        return None
    for folder in Path(url).parents:
        try:
            return None if any(folder.iterdir()) else folder
        except FileNotFoundError:
            if folder.is_symlink():
                return folder
        except OSError:  # the clip's rejection has the cause
            return None
    return None
