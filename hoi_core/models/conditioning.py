"""Inp-TPU (Eq. 1 of the paper): what each DiT is told, built the same way for training and for inference."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from einops import rearrange, reduce
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from hoi_core.arrays import Array, Frame
from hoi_core.layout.placement import Layout
from hoi_core.layout.product import Product
from hoi_core.layout.view import View
from hoi_core.models.autoencoder import Autoencoder, group_frames, load_codec
from hoi_core.models.image_encoder import ImageEncoder
from hoi_core.recipe import Hole, Recipe, Stage
from hoi_core.store import locate

# condition (B, C, T, h, w); hole (B, M, T, h, w), 1 = generate; for Wan's image branch, image (B, 257, 1280).
# Training adds latents (B, C, T, h, w), the answer. A key frame has T = 1.
Tensors: TypeAlias = dict[str, Tensor]


@dataclass(frozen=True)
class Window:
    """F frames as the model sees them. Pixels are (1, 3, F, h, w) in [-1, 1]."""

    source: Tensor
    product: Tensor  # the photo, placed on the fill
    hole: Tensor  # (1, 1, F, h, w)
    fill: Tensor | float = 0.0  # what stands in for the hole's pixels; 0 is grey

    @classmethod
    def seen(cls, crops: Frame, indices: list[int], layout: Layout, view: View, settings: Hole) -> "Window":
        """`crops` (F, h, w, 3) are the frames `indices`, already cropped to `view`."""
        drawn = np.stack([layout.product.draw(layout.boxes[index], view) for index in indices])
        hole = torch.from_numpy(np.stack([layout.holes.weights(index, view) for index in indices]))[None, None]
        source = to_pixels(crops)
        fill = _spread_inwards(source, hole < 0.75) if settings.fill == "smooth" else 0.0
        product = _channels_first(_on_grey(drawn)) + (1 - _channels_first(drawn[..., 3:])) * fill
        return cls(source, product, hole, fill)

    @property
    def masked(self) -> Tensor:
        return self.source * (1 - self.hole) + self.hole * self.fill


def to_pixels(frames: Frame) -> Tensor:
    return _channels_first(frames.astype(np.float32) / 127.5 - 1)


def to_frames(pixels: Tensor) -> Frame:
    levels = ((pixels.float() + 1) * 127.5).round().clamp(0, 255).byte()
    return rearrange(levels, "1 c f h w -> f h w c").contiguous().cpu().numpy()


def panel_width(view_width: int, share: float) -> int:
    """The width of the product's half of the key-frame canvas, in whole tokens."""
    return 16 * int(np.ceil(view_width * share / 16))


class Conditioner:
    def __init__(self, recipe: Recipe, folders: dict[Stage, Path | None], device: torch.device) -> None:
        """Each stage's folder holds its `vae/` and `image_encoder/`, if it has any."""
        self.recipe, self.device = recipe, device
        self.codecs: dict[Stage, Autoencoder] = {
            stage: load_codec(stage, recipe.model_of(stage), locate(folder) if folder else None, device)
            for stage, folder in folders.items()
        }
        self.image_encoder = ImageEncoder(folders["video"], device) if folders["video"] else None

    def keyframe(self, window: Window, product: Product, with_answer: bool = False) -> Tensors:
        """For the window's first frame, on a canvas that has the product's photo intact on the left."""
        height, width = window.source.shape[-2:]
        panel = _panel(product, panel_width(width, self.recipe.keyframe.panel), height)
        source, masked, placed, hole = (
            torch.cat([left, right[:, :, :1]], dim=-1).to(self.device)
            for left, right in zip(
                (panel, panel, panel, 0 * panel[:, :1]),
                (window.source, window.masked, window.product, window.hole),
                strict=True,
            )
        )
        codec = self.codecs["keyframe"]
        # FLUX Fill takes the mask at full resolution, a channel for each pixel of a latent cell.
        cells = rearrange(hole, "b 1 t (h y) (w x) -> b (y x) t h w", y=codec.stride, x=codec.stride)
        tensors = {"condition": _fuse(codec, masked, placed, cells), "hole": cells}
        return tensors | {"latents": codec.encode(source)} if with_answer else tensors

    def video(self, window: Window, key_frame: Frame | None, with_answer: bool = False) -> Tensors:
        """`key_frame` (h, w, 3) is frame 0, and is known everywhere. Without one, frame 0 has a hole like the rest."""
        masked, hole = window.masked, window.hole
        if key_frame is not None:
            masked = torch.cat([to_pixels(key_frame[None]), masked[:, :, 1:]], dim=2)
            hole = torch.cat([0 * hole[:, :, :1], hole[:, :, 1:]], dim=2)
        codec, hole = self.codecs["video"], hole.to(self.device)
        # Wan takes the mask at latent resolution, a channel for each frame of a group. Time is never resampled.
        cells = reduce(group_frames(hole), "b 1 t g (h y) (w x) -> b g t h w", "mean", y=codec.stride, x=codec.stride)
        placed = window.product.to(self.device) if self.recipe.fusion else None
        tensors = {"condition": _fuse(codec, masked.to(self.device), placed, cells), "hole": cells}
        if self.image_encoder:
            first = torch.lerp(masked[:, :, :1], window.product[:, :, :1], hole[:, :, :1].cpu() * self.recipe.fusion)
            tensors["image"] = self.image_encoder(to_frames(first)[0])
        return tensors | {"latents": codec.encode(window.source.to(self.device))} if with_answer else tensors


def _fuse(codec: Autoencoder, masked: Tensor, placed: Tensor | None, cells: Tensor) -> Tensor:
    latents = codec.encode(masked)
    return latents if placed is None else torch.lerp(latents, codec.encode(placed), cells.mean(dim=1, keepdim=True))


def _spread_inwards(pixels: Tensor, known: Tensor) -> Tensor:
    """Each pixel takes the mean of the known ones around it, from as small a neighbourhood as has some."""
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
    """(1, 3, 1, height, width): the product upright, as large as fits."""
    if width == 0:
        return torch.zeros(1, 3, 1, height, 0)
    fitted = 0.96 * min(height, width / product.aspect)
    box = np.array([width / 2, height / 2, fitted * product.aspect, fitted, 0])
    return _channels_first(_on_grey(product.draw(box, View.native(0, 0, width, height)))[None])
