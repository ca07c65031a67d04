"""Inp-TPU (Eq. 1 of the paper): each DiT's conditioning, built the same way for training and for inference."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d

from hoi_core.arrays import Array, Frame
from hoi_core.layout.placement import Layout
from hoi_core.layout.product import Product
from hoi_core.layout.view import View
from hoi_core.models.families import family_of
from hoi_core.models.family import Tensors
from hoi_core.recipe import Hole, Recipe, Stage
from hoi_core.store import locate


@dataclass(frozen=True)
class Window:
    """F frames as the model sees them. Pixels are (1, 3, F, h, w) in [-1, 1]."""

    source: Tensor
    product: Tensor  # the photo, placed on the fill
    hole: Tensor  # (1, 1, F, h, w)
    fill: Tensor | float = 0.0  # what stands in for the hole's pixels; 0 is grey
    fuses_pixels: bool = False  # equation 1 is applied before the codec, whose cells are wider than a finger

    @classmethod
    def from_crops(cls, crops: Frame, indices: list[int], layout: Layout, view: View, settings: Hole) -> "Window":
        """Draws the hole and the product for `crops` (F, h, w, 3): the frames `indices`, cropped to `view`."""
        drawn = np.stack([layout.product.draw(layout.boxes[index], view) for index in indices])
        hole = torch.from_numpy(np.stack([layout.holes.weights(index, view) for index in indices]))[None, None]
        source = to_pixels(crops)
        fill: Tensor | float = 0.0
        if settings.fill == "smooth":
            hands = torch.from_numpy(np.stack([layout.holes.on_hands(index, view) for index in indices]))
            is_skin = max_pool2d(hands[None], 5, stride=1, padding=2) > 0  # which would smear across the background
            fill = _spread_inwards(source, (hole < 0.75) & ~is_skin)
        product = _channels_first(_on_grey(drawn)) + (1 - _channels_first(drawn[..., 3:])) * fill
        return cls(source, product, hole, fill, fuses_pixels=settings.fill == "smooth" and settings.uses_hands)

    @property
    def masked(self) -> Tensor:
        return self.source * (1 - self.hole) + self.hole * self.fill


def to_pixels(frames: Frame) -> Tensor:
    return _channels_first(frames.astype(np.float32) / 127.5 - 1)


def to_frames(pixels: Tensor) -> Frame:
    levels = ((pixels.float() + 1) * 127.5).round().clamp(0, 255).byte()
    return rearrange(levels, "1 c f h w -> f h w c").contiguous().cpu().numpy()


class Conditioner:
    """Encodes a window into each stage's conditioning. It loads the encoders of the stages in `folders` only."""

    def __init__(self, recipe: Recipe, folders: dict[Stage, Path | None], device: torch.device) -> None:
        """A stage's folder holds its family's `encoder_parts`. A DiT from scratch has none."""
        self.recipe, self.device = recipe, device
        self.families = {stage: family_of(recipe, stage) for stage in folders}
        self.autoencoders = {
            stage: self.families[stage].load_autoencoder(locate(folder) if folder else None, device)
            for stage, folder in folders.items()
        }
        folder = folders.get("video")
        self.image_encoder = self.families["video"].load_image_encoder(folder, device) if folder else None

    def keyframe(self, window: Window, product: Product, with_target: bool = False) -> Tensors:
        """Conditioning for the window's first frame. The photo is a reference, or stands left of it on one canvas."""
        height, width = window.source.shape[-2:]
        panel, references = _panel(product, self.recipe.keyframe.panel_width(width), height), {}
        if self.families["keyframe"].takes_references and panel.numel():
            panel, references = panel[..., :0], {"photo": self.autoencoders["keyframe"].encode(panel.to(self.device))}

        def canvas(left: Tensor, right: Tensor) -> Tensor:
            return torch.cat([left, right[:, :, :1]], dim=-1)

        hole = canvas(0 * panel[:, :1], window.hole)
        target = canvas(panel, window.source) if with_target else None
        masked, placed = canvas(panel, window.masked), canvas(panel, window.product)
        return self._encode("keyframe", masked, placed, hole, target, window.fuses_pixels) | references

    def video(self, window: Window, first_frame: Frame | None, with_target: bool = False) -> Tensors:
        """Conditioning for the window. `first_frame` (h, w, 3) is known everywhere; without it, frame 0 has a hole."""
        masked, hole = window.masked, window.hole
        if first_frame is not None:
            masked = torch.cat([to_pixels(first_frame[None]), masked[:, :, 1:]], dim=2)
            hole = torch.cat([0 * hole[:, :, :1], hole[:, :, 1:]], dim=2)
        placed = window.product if self.recipe.fusion else None
        tensors = self._encode(
            "video", masked, placed, hole, window.source if with_target else None, window.fuses_pixels
        )
        if self.image_encoder:
            first = masked[:, :, :1] if placed is None else masked[:, :, :1].lerp(placed[:, :, :1], hole[:, :, :1])
            tensors["image"] = self.image_encoder(to_frames(first)[0])
        return tensors

    def _encode(
        self, stage: Stage, masked: Tensor, placed: Tensor | None, hole: Tensor, target: Tensor | None, in_pixels: bool
    ) -> Tensors:
        """Equation 1, on latents: (1 - m) E(masked source) + m E(placed product); or `in_pixels`, before encoding."""
        encode, mask = self.autoencoders[stage].encode, self.families[stage].mask_channels(hole.to(self.device))
        if in_pixels and placed is not None:
            masked, placed = masked.lerp(placed, hole), None
        condition = encode(masked.to(self.device))
        if placed is not None:
            condition = torch.lerp(condition, encode(placed.to(self.device)), mask.mean(dim=1, keepdim=True))
        tensors = {"condition": condition, "hole": mask}
        return tensors if target is None else tensors | {"latents": encode(target.to(self.device))}


def _spread_inwards(pixels: Tensor, known: Tensor) -> Tensor:
    """Push-pull fill: each pixel takes the mean of the known ones in the smallest neighbourhood that has some."""
    levels = [rearrange(torch.cat([pixels * known, known], dim=1), "1 c f h w -> f c h w")]
    while min(levels[-1].shape[-2:]) > 1:
        levels.append(avg_pool2d(levels[-1], 4, stride=2, padding=1, count_include_pad=False))
    total = levels[0].sum(dim=(2, 3), keepdim=True)
    filled = total[:, :3] / total[:, 3:].clamp(min=1)
    for level in reversed(levels):
        colour, weight = level[:, :3], level[:, 3:]
        coarse = interpolate(filled, level.shape[-2:], mode="bilinear")
        filled = torch.lerp(coarse, colour / weight.clamp(min=1e-9), (3 * weight).clamp(max=1))
    return rearrange(filled, "f c h w -> 1 c f h w")


def _on_grey(drawn: Array) -> Array:
    return 2 * drawn[..., :3] - drawn[..., 3:]


def _channels_first(frames: Array) -> Tensor:
    return rearrange(torch.from_numpy(frames), "f h w c -> 1 c f h w")


def _panel(product: Product, width: int, height: int) -> Tensor:
    """Draws the product upright and as large as fits, (1, 3, 1, height, width)."""
    if width == 0:
        return torch.zeros(1, 3, 1, height, 0)
    fitted = 0.96 * min(height, width / product.aspect)
    box = np.array([width / 2, height / 2, fitted * product.aspect, fitted, 0])
    return _channels_first(_on_grey(product.draw(box, View.native(0, 0, width, height)))[None])
