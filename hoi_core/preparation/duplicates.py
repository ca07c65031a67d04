"""Finds the same footage twice, also after it was re-encoded or resized."""

from base64 import b64decode, b64encode
from collections import defaultdict

import cv2
import numpy as np
from scipy.spatial import KDTree

from hoi_core.media.clean_clips import CleanClip
from hoi_core.media.masks import Masks
from hoi_core.preparation.items import Item, Part, Problem

GRID, OBJECT_GRID = 8, 3  # cells a side
INDEXED = 16  # cells; a tree over all of them would prune nothing
# Levels of 255, in any one cell. Two takes in one studio must differ, and a perceptual hash would match them.
TOLERANCE = 10
MASK_LEVEL = 50  # of a full cell: two tracks of one object may differ by a fifth of a cell


def signature_of(clip: CleanClip, masks: Masks) -> str:
    """A thumbnail signature: three frames on a coarse grid, with the object's place and colours."""
    cells = []
    for index in np.linspace(0, len(masks) - 1, 3).round().astype(int).tolist():
        frame, mask = clip[index], masks[index].astype(np.uint8)
        x, y, width, height = cv2.boundingRect(mask)
        close_up = frame[y : y + height, x : x + width] if width else frame
        for picture, grid in ((np.dstack([frame, MASK_LEVEL * mask]), GRID), (close_up, OBJECT_GRID)):
            cells.append(cv2.resize(picture, (grid, grid), interpolation=cv2.INTER_AREA).tobytes())
    return b64encode(b"".join(cells)).decode()


def mark_duplicates(items: list[Item]) -> None:
    """Rejects all but one of equal parts: the one with the most pixels stays, and then that with the first id."""
    by_length: dict[int, list[tuple[Item, Part]]] = defaultdict(list)
    for item in sorted(items, key=lambda item: (-item.scan.width * item.scan.height if item.scan else 0, item.row.id)):
        for part in item.open_parts:
            by_length[len(part.frames)].append((item, part))
    for group in by_length.values():
        signatures = np.array([np.frombuffer(b64decode(part.signature), np.uint8) for _, part in group])
        telling = signatures[:, np.argsort(signatures.std(axis=0), kind="stable")[-INDEXED:]]
        tree = KDTree(telling)
        for position, (item, part) in enumerate(group):
            if part.problem:
                continue
            near = np.array(tree.query_ball_point(telling[position], TOLERANCE, p=np.inf))
            for other in near[
                np.abs(signatures[near].astype(np.int16) - signatures[position]).max(axis=1) <= TOLERANCE
            ]:
                if other > position and not (twin := group[other][1]).problem:
                    twin.problem = Problem(kind="duplicate", reason=f"the same footage as {item.row.id}")
