"""SAM 2.1 through transformers, at any input size: masks on one image, and one mask followed through a video."""

import logging
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
import torch

from hoi_core.arrays import Array, Frame, Mask
from hoi_core.models.loading import LOAD_LOCK, from_pretrained, loading
from hoi_core.recipe import Tracking
from hoi_core.tracking.rects import box_iou, grown
from hoi_core.tracking.target import Box

log = logging.getLogger(__name__)

Rect = tuple[int, int, int, int]  # x0, y0, x1, y1
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OUTSIDE, INSIDE, TOP_LEFT, BOTTOM_RIGHT = range(4)  # SAM's point labels
MEMORY_FRAMES = 16  # SAM looks no further back, except at the prompted one
CONTEXT = 1.9  # the crop's side over the object's


@dataclass(frozen=True)
class Prompt:
    points: tuple[tuple[float, float], ...]
    labels: tuple[int, ...]

    @classmethod
    def box(cls, x0: float, y0: float, x1: float, y1: float) -> "Prompt":
        return cls(((x0, y0), (x1, y1)), (TOP_LEFT, BOTTOM_RIGHT))

    @classmethod
    def point(cls, x: float, y: float) -> "Prompt":
        return cls(((x, y),), (INSIDE,))


def bounding_rect(mask: Mask) -> Rect:
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return x, y, x + width, y + height


def square_around(x: float, y: float, side: float, shape: tuple[int, ...]) -> Rect:
    """A square centred near (x, y), shifted into the frame and clipped to it."""
    width, height = min(round(side), shape[1]), min(round(side), shape[0])
    x0 = int(np.clip(x - width / 2, 0, shape[1] - width))
    y0 = int(np.clip(y - height / 2, 0, shape[0] - height))
    return x0, y0, x0 + width, y0 + height


def without_specks(mask: Mask, min_share: float = 0.03) -> Mask:
    """Drops islands far smaller than the mask: one stray pixel would stretch the box."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    keep = stats[:, cv2.CC_STAT_AREA] >= min_share * mask.sum()
    keep[0] = False
    return keep[labels]


def stability(logits: Array) -> Array:
    """SAM's stability score, (K, h, w) -> (K,): near 1 where a mask hardly depends on the threshold."""
    return (logits > 1).sum(axis=(1, 2)) / np.maximum((logits > -1).sum(axis=(1, 2)), 1)


def box_fits(logits: Array, ious: Array, rect: Rect, box: Box) -> Array:
    """Rates masks (K, h, w) over `rect` as the whole object in `box`: (K,) from 0 to 1.

    SAM's own IoU score is not enough: garbage is unstable, a part does not span the box, and background spills out.
    """
    scale = np.tile(np.subtract(rect[2:], rect[:2]) / logits.shape[:0:-1], 2)
    spans = [rect[:2] * 2 + scale * bounding_rect(without_specks(own > 0)) for own in logits]
    x0, y0, x1, y1 = np.rint((np.array(box) - rect[:2] * 2) / scale).clip(0).astype(int)
    beyond = np.ones(logits.shape[1:], bool)
    beyond[y0:y1, x0:x1] = False
    spills = (logits[:, beyond] > 0).sum(axis=1) / max(beyond.sum(), 0.05 * beyond.size)
    return ious * np.sqrt([box_iou(tuple(span), box) for span in spans] * stability(logits)) * (1 - spills)


def full_mask(logits: Array, rect: Rect, shape: tuple[int, ...]) -> Mask:
    """(h, w) logits over `rect` as a mask of the whole frame."""
    x0, y0, x1, y1 = rect
    mask = np.zeros(shape[:2], bool)
    mask[y0:y1, x0:x1] = cv2.resize(logits, (x1 - x0, y1 - y0), interpolation=cv2.INTER_CUBIC) > 0
    return mask


class Sam:
    """Segments and tracks with SAM 2.1. It loads lazily, so that given masks and cached tracks need no download."""

    def __init__(self, settings: Tracking, device: torch.device) -> None:
        self.name, self.device = settings.model, device
        self.size = settings.size or (1024 if self.device.type == "cuda" else 384)

    def propose(self, image: Frame, rect: Rect, prompts: list[Prompt]) -> tuple[Array, Array]:
        """Three masks for each prompt (all of one length): logits (P, 3, h, w) over `rect`, and IoU scores (P, 3)."""
        model, logits, ious = self._image_model, [], []
        size = model.config.prompt_encoder_config.image_size
        with torch.inference_mode(), self._autocast():
            embeddings = model.get_image_embeddings(self._pixels(image, rect, size)[None])
            for first in range(0, len(prompts), 16):
                points, labels = self._points(prompts[first : first + 16], rect, size)
                output = model(image_embeddings=embeddings, input_points=points, input_labels=labels)
                logits.append(output.pred_masks[0].float().cpu().numpy())
                ious.append(output.iou_scores[0].float().cpu().numpy())
        return np.concatenate(logits), np.concatenate(ious)

    def segment(self, image: Frame, box: Box) -> Mask:
        """Segments the object in `box`, on a crop around it."""
        return self.segment_rated(image, box)[0]

    def segment_rated(self, image: Frame, box: Box, context: float = 1.5) -> tuple[Mask, float]:
        """Like `segment`, with how well the mask fits the box, from 0 to 1. The crop is `context` times the box."""
        x0, y0, x1, y1 = box
        rect = square_around((x0 + x1) / 2, (y0 + y1) / 2, context * max(x1 - x0, y1 - y0) + 16, image.shape)
        # A slightly wider box takes in a knob or a spout that `box` cuts off.
        logits, ious = self.propose(image, rect, [Prompt.box(*box), Prompt.box(*grown(box, 0.06))])
        logits = np.concatenate(logits)  # (6, h, w)
        fits = box_fits(logits, ious.ravel(), rect, box)
        # Of about equally good masks a clearly larger one is the whole: the mug with its handle.
        areas = (logits > 0).sum(axis=(1, 2)) * (fits >= fits.max() - 0.06)
        best = (fits * (areas >= 0.96 * areas.max())).argmax()
        return without_specks(full_mask(logits[best], rect, image.shape), 0.005), float(fits[best])

    def segment_at(self, image: Frame, x: float, y: float) -> Mask:
        """The whole object under a point. SAM scores a logo or a label higher, so the largest stable mask wins."""
        height, width = image.shape[:2]
        rect, step = (0, 0, width, height), 0.02 * min(height, width)
        nearby = [Prompt.point(x + dx, y + dy) for dx in (0, -step, step) for dy in (0, -step, step)]
        logits = np.concatenate(self.propose(image, rect, nearby)[0])  # (27, h, w)
        holds_point = logits[:, int(y / height * logits.shape[1]), int(x / width * logits.shape[2])] > 0
        stabilities = stability(logits)
        is_stable = stabilities >= min(0.85, stabilities[:3].max())
        best = logits[((logits > 0).sum(axis=(1, 2)) * holds_point * is_stable).argmax()]
        mask = without_specks(full_mask(best, rect, image.shape))
        return self.segment(image, bounding_rect(mask)) if mask.any() else mask

    def follow(
        self, frames: Iterable[Frame], start: Mask, cuts: Container[int] = (), rects: Sequence[Rect] | None = None
    ) -> Iterator[Mask]:
        """Propagates the mask `start` from the first frame. After each of `cuts` the object is sought anew.

        Several masks (K, H, W) share the image encoder, and their union is yielded.
        SAM sees a crop that travels with the object (or `rects`), so that a small input size still gives fine edges.
        """
        from transformers import Sam2VideoInferenceSession

        session = Sam2VideoInferenceSession(
            inference_device=self.device, inference_state_device=self.device, dtype=torch.float32
        )
        starts = start.reshape(-1, *start.shape[-2:])
        slots = [session.obj_id_to_idx(number) for number in range(len(starts))]
        memories = [session.output_dict_per_obj[slot]["non_cond_frame_outputs"] for slot in slots]
        cropper = _CropTracker(mask := starts.max(axis=0), self.size)
        for index, frame in enumerate(frames):
            if index in cuts:
                cropper.side = max(frame.shape)
                for memory in memories:
                    memory.clear()
            rect = cropper.rect(frame.shape) if rects is None else rects[index]
            if index == 0:
                for slot, crop in zip(slots, starts[:, rect[1] : rect[3], rect[0] : rect[2]], strict=True):
                    small = cv2.resize(crop.astype(np.float32), (self.size,) * 2, interpolation=cv2.INTER_AREA) > 0.5
                    session.add_mask_inputs(slot, 0, torch.from_numpy(small)[None, None])
                session.obj_with_new_inputs = list(range(len(starts)))
            with self._autocast():
                output = self._video_model(session, frame_idx=index, frame=self._pixels(frame, rect, self.size))
            if index:
                logits = output.pred_masks[:, 0].amax(dim=0).float().cpu().numpy()
                mask = without_specks(full_mask(logits, rect, frame.shape), 0.005)
            cropper.update(mask)
            # The session would otherwise keep every frame and its memory.
            session.processed_frames.pop(index)
            for memory in memories:
                memory.pop(index - MEMORY_FRAMES, None)
            yield mask

    def _pixels(self, image: Frame, rect: Rect, size: int) -> torch.Tensor:
        x0, y0, x1, y1 = rect
        interpolation = cv2.INTER_AREA if min(x1 - x0, y1 - y0) > size else cv2.INTER_LINEAR
        crop = cv2.resize(image[y0:y1, x0:x1], (size, size), interpolation=interpolation)
        return torch.from_numpy(((crop / 255 - MEAN) / STD).astype(np.float32)).permute(2, 0, 1).to(self.device)

    def _points(self, prompts: list[Prompt], rect: Rect, size: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Coordinates (1, P, N, 2) in SAM's input, and labels (1, P, N)."""
        x0, y0, x1, y1 = rect
        points = (np.array([prompt.points for prompt in prompts]) - (x0, y0)) * size / (x1 - x0, y1 - y0)
        labels = torch.tensor([[prompt.labels for prompt in prompts]], dtype=torch.int32, device=self.device)
        return torch.tensor(points[None], dtype=torch.float32, device=self.device), labels

    def _autocast(self) -> torch.autocast:
        """Autocasts to bfloat16 where it is native: that halves the time, while emulation multiplies it."""
        native = self.device.type == "cuda" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        return torch.autocast(self.device.type, torch.bfloat16, enabled=native)

    @cached_property
    def _video_model(self) -> Any:
        return self._load("Sam2VideoModel", self.size)

    @cached_property
    def _image_model(self) -> Any:
        return self._load("Sam2Model", max(self.size, 512))  # a handful of images, so the size costs little

    def _load(self, class_name: str, size: int) -> Any:
        what = f"tracking.model {self.name}"
        log.debug("loading %s at %d px", self.name, size)
        with LOAD_LOCK, loading(what):
            import transformers

            model_class = getattr(transformers, class_name)
            config = model_class.config_class.from_pretrained(self.name)
            config.image_size = config.prompt_encoder_config.image_size = size
            config.vision_config.backbone_feature_sizes = [[size // stride] * 2 for stride in (4, 8, 16)]
            config.memory_attention_rope_feat_sizes = [size // 16] * 2
            return from_pretrained(model_class, self.name, what, config=config).to(self.device)


class _CropTracker:
    """Keeps a crop on the object. It widens at once, narrows slowly, and opens up while the object is lost."""

    def __init__(self, start: Mask, min_side: int) -> None:
        self.min_side, self.x, self.y, self.side = min_side, 0.0, 0.0, 0.0
        self.update(start)

    def rect(self, shape: tuple[int, ...]) -> Rect:
        return square_around(self.x, self.y, max(self.side, self.min_side), shape)

    def update(self, mask: Mask) -> None:
        if mask.any():
            x0, y0, x1, y1 = bounding_rect(mask)
            self.x, self.y = (x0 + x1) / 2, (y0 + y1) / 2
            self.side = max(CONTEXT * max(x1 - x0, y1 - y0), 0.97 * self.side)
        else:
            self.side = min(1.15 * self.side, max(mask.shape))
