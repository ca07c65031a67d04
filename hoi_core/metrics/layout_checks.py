"""Checks on where the product is put: in a hand, off the mouth, at a steady size and in view.

They read the layout and no pixel, so they hold for any renderer. Each measures the product against the old object,
which a presenter may well put down, drink from or take out of the frame.
"""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import distance_transform_edt, maximum_filter1d, median_filter, minimum_filter1d

from hoi_core.arrays import Array, Mask
from hoi_core.layout.geometry import BoxTrack, corners, side
from hoi_core.layout.placement import Layout
from hoi_core.layout.view import View

GRID = 96  # cells across the square around the product and the old object
SAMPLES_A_SECOND, SUSTAINED = 8, 3  # a fault counts if it shows on most of so many samples in a row
HOLDING = 0.1  # of the old object's side: a hand this near holds it
MAX_GAP = 1.0


@dataclass(frozen=True)
class Peak:
    value: float
    frame: int


def check_layout(layout: Layout, track: BoxTrack, frames: range, fps: float) -> dict[str, Peak]:
    """The worst value of each check on `frames`, which lie in one appearance. The names are those of `Scores`."""
    sampled = frames[:: max(round(fps / SAMPLES_A_SECOND), 1)]
    appearance = next(each for each in layout.appearances if frames.start in each)
    gap, mouth, hidden = np.array([_measure(layout, track, index) for index in sampled]).T
    series = {"mouth_covered": mouth, "hidden": hidden}
    if layout.hands is not None:
        series["hand_gap"] = np.full(len(sampled), MAX_GAP) if _is_never_held(track, appearance) else gap
    if (changes := _size_changes(layout, track, appearance)) is not None:
        series["size_change"] = changes[np.subtract(sampled, appearance.start)]
    sustained = {name: median_filter(values, SUSTAINED, mode="mirror") for name, values in series.items()}
    return {
        name: Peak(float(values.max()), sampled[int(np.lexsort([series[name], values])[-1])])
        for name, values in sustained.items()
    }


def _measure(layout: Layout, track: BoxTrack, index: int) -> tuple[float, float, float]:
    """On one frame: the gap to the nearest hand, the share of the mouth that is covered, and the hidden share."""
    assert layout.old is not None
    box, old_mask = layout.boxes[index], layout.old[index]
    points = corners(np.stack([box, track.cover[index]])).reshape(-1, 2)
    extent = max(round(1.3 * np.ptp(points, axis=0).max()), 1)
    left, top = np.rint((points.min(axis=0) + points.max(axis=0) - extent) / 2).astype(int).tolist()
    view, cell = View(left, top, extent, extent, (GRID, GRID)), extent / GRID
    x, y = np.meshgrid(*(np.floor(start + (np.arange(GRID) + 0.5) * cell).astype(int) for start in (left, top)))
    inside = (x >= 0) & (y >= 0) & (x < old_mask.shape[1]) & (y < old_mask.shape[0])

    def on_grid(mask: Mask) -> Mask:
        return inside & mask[y * inside, x * inside]

    product, old = layout.product.draw(box, view)[..., 3] > 0.3, on_grid(old_mask)
    hands = np.zeros_like(old) if layout.hands is None else on_grid(layout.hands[index])
    if not product.any():
        return 0, 0, 1

    gap = mouth = 0.0
    if hands.any() and old.any():
        to_hand = distance_transform_edt(~hands) * cell
        if (old_gap := to_hand[old].min()) < HOLDING * side(track.smoothed[index]):
            gap = float(np.clip((to_hand[product].min() - old_gap) / side(box), 0, MAX_GAP))
    if layout.mouths is not None and not np.isnan(disc := layout.mouths[index]).any():
        on_mouth = (np.hypot(x - disc[0], y - disc[1]) < disc[2]) & ~hands
        mouth = float(np.clip((product[on_mouth].sum() - old[on_mouth].sum()) * cell**2 / (np.pi * disc[2] ** 2), 0, 1))
    is_old_cut_off = old_mask[[0, -1]].any() or old_mask[:, [0, -1]].any()
    return gap, mouth, 0 if is_old_cut_off else float((hands | ~inside)[product].mean())


def _is_never_held(track: BoxTrack, appearance: range) -> bool:
    """Whether the detector saw hands, but none ever touches the object: then the wrong one was tracked."""
    if track.grips is None or track.hand_sides is None:
        return False
    return bool(np.isnan(track.grips[appearance]).all() and not np.isnan(track.hand_sides[appearance]).all())


def _size_changes(layout: Layout, track: BoxTrack, appearance: range) -> Array | None:
    """(N,) the product's largest size over its smallest, peaking where it is furthest from its usual one.

    Distance changes the hands too, and the detector's boxes of them are noisy. So a change counts only as far as the
    product has it and no sighting of the hands around then does. None if they were not seen.
    """
    hand_sides = np.array([]) if track.hand_sides is None else track.hand_sides[appearance]
    if len(seen := np.flatnonzero(~np.isnan(hand_sides))) < SUSTAINED:
        return None
    own, hands = np.log(side(layout.boxes[appearance])), median_filter(np.log(hand_sides[seen]), 3, mode="mirror")
    own -= np.median(own)
    least, most = (
        np.interp(np.arange(len(own)), seen, extreme(hands - np.median(hands), 3))
        for extreme in (minimum_filter1d, maximum_filter1d)
    )
    unexplained = own - own.clip(np.minimum(least, 0), np.maximum(most, 0))
    factors: Array = np.exp(np.ptp(unexplained) * np.abs(unexplained) / max(np.abs(unexplained).max(), 1e-9))
    return factors
