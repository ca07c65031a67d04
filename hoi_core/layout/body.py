"""The presenter's body as a ruler and as an obstacle: centimetres in pixels, and where the mouth is."""

import numpy as np

from hoi_core.arrays import Array, Boxes
from hoi_core.errors import InputError
from hoi_core.layout.geometry import BoxTrack, rotate_points, side

# A face's rectangle takes in the ears, the hairline and the chin. An adult's is about 18.5 cm from hairline to chin.
FACE_CM = np.array([21.7, 24.9])  # the rectangle's width and height
# Discs on a face: how far below the rectangle's middle, and the radius, in its heights.
MOUTH, FEATURES = (0.18, 0.11), (0.05, 0.26)  # the latter takes in the eyes too
HAND_CM = 13  # the side of the detector's box around a hand that holds something


def true_heights(track: BoxTrack, faces: Array, height_cm: float, object_height_cm: float | None) -> Array:
    """(N,) pixels that a product of `height_cm` is tall, by the old object, else by a face, else by a hand."""
    if object_height_cm:
        return track.smoothed[:, 3] * height_cm / object_height_cm
    rects, sides = nearest_faces(track.smoothed, faces), side(track.smoothed)
    by_face = ((rects[:, 2:] - rects[:, :2]) / FACE_CM).min(axis=1)  # a moving face's rectangle is longer one way
    by_hand = np.full(len(sides), np.nan) if track.hand_sides is None else track.hand_sides / HAND_CM
    pixels_per_cm = np.full(len(sides), np.nan)
    for frames in track.appearances:
        if rulers := [own for own in (by_face[frames], by_hand[frames]) if not np.isnan(own).all()]:
            pixels_per_cm[frames] = np.nanmedian(rulers[0]) * sides[frames] / np.median(sides[frames])
    if np.isnan(pixels_per_cm).all():
        raise InputError(
            "height_cm has nothing to go by, since no face or hand was measured: "
            "give the held object's own height as object_height_cm"
        )
    # An appearance too brief for the detector goes by the object's size in the others.
    return height_cm * np.where(np.isnan(pixels_per_cm), sides * np.nanmedian(pixels_per_cm / sides), pixels_per_cm)


def nearest_faces(boxes: Boxes, faces: Array) -> Array:
    """(N, 4) of `faces` (N, F, 4), the one that is fewest of its own heights from each box; NaN without one."""
    if not faces.shape[1]:
        return np.full((len(boxes), 4), np.nan)
    middles, heights = (faces[..., :2] + faces[..., 2:]) / 2, faces[..., 3] - faces[..., 1]
    distances = np.linalg.norm(middles - boxes[:, None, :2], axis=-1) / heights
    return faces[np.arange(len(boxes)), np.nan_to_num(distances, nan=np.inf).argmin(axis=1)]


def face_discs(boxes: Boxes, faces: Array, part: tuple[float, float]) -> Array:
    """(N, 3) x, y and radius of the `MOUTH` or the `FEATURES` of the face nearest to each box; NaN without one."""
    x0, y0, x1, y1 = nearest_faces(boxes, faces).T
    return np.column_stack([(x0 + x1) / 2, (y0 + y1) / 2 + part[0] * (y1 - y0), part[1] * (y1 - y0)])


def clearance(boxes: Boxes, discs: Array) -> Array:
    """(N,) how far each box is from its disc (x, y, radius): 0 when centred on it, 1 when they just touch."""
    apart = rotate_points(boxes[:, :2] - discs[:, :2], -boxes[:, 4])
    return (np.abs(apart) / (boxes[:, 2:4] / 2 + discs[:, 2:])).max(axis=1)
