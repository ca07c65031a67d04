"""The self-contained HTML report that `prepare` writes: counts, reasons, bucket sizes and thumbnails."""

from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from upath import UPath

from hoi_core.dataset.manifest import Manifest, Shard
from hoi_core.dataset.shards import thumbnail_path
from hoi_core.listing import MAX_REQUESTS
from hoi_core.reports.pages import write_html
from hoi_core.store import fingerprint

MAX_THUMBNAILS = 240  # some 20 kB each


def write_dataset_page(
    root: UPath, manifest: Manifest, warnings: Sequence[tuple[str, str]] = (), is_committed: bool = True
) -> UPath:
    """Writes the page, and returns its path. `warnings` has a clip's id with each line."""
    path = root / ("report.html" if is_committed else "failed.html")
    shards = [(clip, shard) for clip in manifest.clips for shard in clip.shards]
    # Doubtful choices first, but never so many that no ordinary one is seen. A hash samples both evenly.
    shuffled = sorted(shards, key=lambda pair: fingerprint(pair[0].id, pair[1].start))
    doubtful = [pair for pair in shuffled if pair[1].doubtful]
    sure = [pair for pair in shuffled if not pair[1].doubtful]
    shown = [*doubtful[: max(MAX_THUMBNAILS // 2, MAX_THUMBNAILS - len(sure))], *sure][:MAX_THUMBNAILS]
    shown.sort(key=lambda pair: (not pair[1].doubtful, pair[0].id, pair[1].start))
    with ThreadPoolExecutor(MAX_REQUESTS) as pool:
        pictures = list(pool.map(lambda pair: _base64_thumbnail(root, pair[1]), shown))

    rejected, gaps = defaultdict(list), defaultdict(list)
    for rejection in manifest.rejected:
        rejected[rejection.kind].append(rejection)
    for clip in manifest.clips:
        for gap in clip.left_out:
            gaps[gap.kind].append((clip.id, gap))
    splits: dict[str, Counter[str]] = defaultdict(Counter)
    for clip, shard in shards:
        splits[clip.split].update(clips=int(shard is clip.shards[0]), parts=1, pairs=len(shard.buckets))
    write_html(
        path,
        "dataset_page.html",
        manifest=manifest,
        is_committed=is_committed,
        splits=splits,
        buckets=Counter(bucket for _, shard in shards for bucket in shard.buckets).most_common(),
        rejected=rejected,
        gaps=gaps,
        warnings=warnings,
        parts=len(shards),
        doubtful=len(doubtful),
        thumbnails=[(*pair, picture) for pair, picture in zip(shown, pictures, strict=True)],
    )
    return path


def _base64_thumbnail(root: UPath, shard: Shard) -> str | None:
    with suppress(FileNotFoundError):  # training needs none, so they may have been cleared away
        return b64encode(thumbnail_path(root, shard.key).read_bytes()).decode()
    return None
