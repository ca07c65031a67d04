"""Which video goes with which product, and where the result goes."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product as every_pairing
from urllib.parse import quote

from hoi_core.errors import InputError
from hoi_core.store import fingerprint, seed_from
from hoi_core.tables.rows import PLACING, PairRow, ProductRow, VideoRow

STATE, RESULTS, REVIEW = "_catalog", "results.parquet", "review.html"
# What some file system, store or URL gives a meaning to; also leading dots, and what Windows drops at the end.
UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\%:*?"<>|#\[\]]|^\.|[. ]$')
LONGEST_NAME = 200  # bytes


@dataclass(frozen=True)
class Pair:
    video: VideoRow
    product: ProductRow  # with the pair's own size and place
    seed: int
    extra: dict[str, str]
    keyframe: str | None = None

    @property
    def files(self) -> list[str]:
        return [*self.video.files, *self.product.files, *filter(None, [self.keyframe])]

    @property
    def name(self) -> str:
        """The result's path in the catalog's folder, without a suffix."""
        return f"{file_name(self.video.id)}/{file_name(self.product.id)}"


def list_pairs(videos: list[VideoRow], products: list[ProductRow], table: Sequence[PairRow] | None) -> list[Pair]:
    """Lists the table's pairs, else all. Those go product by product, so that a short run finishes whole products."""
    _check_names("video", (row.id for row in videos))
    _check_names("product", (row.id for row in products))
    if table is None:
        table = [PairRow(video=video.id, product=product.id) for product, video in every_pairing(products, videos)]
    video_of, product_of, pairs = {row.id: row for row in videos}, {row.id: row for row in products}, []
    for row in table:
        for what, name, known in (("video", row.video, video_of), ("product", row.product, product_of)):
            if name not in known:
                raise InputError(f"the table of pairs names the {what} {name!r}, which is not among the {what}s' ids")
        product = product_of[row.product]
        if placing := row.model_dump(include=PLACING, exclude_none=True):
            product = product.model_copy(update=placing)
        seed = seed_from(row.video, row.product) % 2**31 if row.seed is None else row.seed
        pairs.append(Pair(video_of[row.video], product, seed, row.extra, row.keyframe))
    return pairs


@cache
def file_name(name: str) -> str:
    """Percent-escapes an id into one path component. No two ids get the same."""
    safe = UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", name)
    safe = re.sub(r"[\udc80-\udcff]", lambda match: quote(match[0], errors="surrogateescape"), safe)  # not UTF-8
    if safe.lower() in (STATE, RESULTS, REVIEW):
        safe = f"%{ord(safe[0]):02X}{safe[1:]}"
    if len(safe.encode()) > LONGEST_NAME:
        safe = f"{safe.encode()[: LONGEST_NAME - 30].decode(errors='ignore')}%-{fingerprint(name)}"
    return safe


def _check_names(what: str, ids: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in ids:
        if (twin := seen.setdefault(unicodedata.normalize("NFC", name).casefold(), name)) != name:
            raise InputError(f"the {what} ids {twin!r} and {name!r} would be one file on macOS and Windows: rename one")
