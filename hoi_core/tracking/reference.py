"""The product 'photo' of a training pair, cut from the clip itself."""

import cv2
import numpy as np
from PIL import Image

from hoi_core.arrays import Boxes, Frame, Mask
from hoi_core.layout.geometry import BoxTrack, corners, side
from hoi_core.layout.product import Product
from hoi_core.media.morphology import convex_hull, dilate, fill_from

FINGER_GAP = 0.4  # of the object's side: narrower notches in its mask are taken for fingers


def clearest_frame(boxes: BoxTrack, window: range) -> int:
    """The least occluded frame, from outside `window` unless those show much less of the object.

    It is of the same appearance, since what comes back may be another product.
    """
    frames = next(frames for frames in boxes.appearances if window.start in frames)
    ranks = boxes.visibility.copy()
    ranks[window.start : window.stop] *= 0.5
    return frames[int(ranks[frames].argmax())]


def cut_reference(frame: Frame, mask: Mask, box: Boxes) -> Product:
    """Cuts the object out upright, and inpaints finger-shaped gaps, which would leak where the fingers go."""
    radius = FINGER_GAP * float(side(box))
    pad = int(radius) + 2
    width, height = np.maximum(np.rint(box[2:4]), 2).astype(int).tolist()
    upright = np.array([(0, 0), (width, 0), (width, height)]) + pad
    warp = cv2.getAffineTransform((corners(box)[:3] - 0.5).astype(np.float32), (upright - 0.5).astype(np.float32))
    size = (width + 2 * pad, height + 2 * pad)
    colours = cv2.warpAffine(frame, warp, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    coverage = cv2.warpAffine(mask.astype(np.float32), warp, size)
    visible = coverage > 0.5 * coverage.max()
    outline = dilate(dilate(visible, radius), -radius) & convex_hull(visible) | visible
    if cv2.connectedComponents(dilate(visible, -0.05 * float(side(box))).astype(np.uint8))[0] > 2:
        outline = convex_hull(visible) | visible  # a whole hand parts it, and would leave a waist
    core = dilate(visible, -max(0.012 * float(side(box)), 1))  # edge pixels are part skin or background
    alpha = cv2.GaussianBlur(255 * outline.astype(np.uint8), (0, 0), 0.5)
    return Product(Image.fromarray(np.dstack([fill_from(colours, core if core.any() else visible), alpha])))
