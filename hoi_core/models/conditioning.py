"""Inp-TPU (Eq. 1 of the paper): what each DiT is told, built the same way for training and for inference."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from einops import rearrange, reduce
from torch import Tensor

from hoi_core.arrays import Array, Frame
from hoi_core.layout.plan import Layout
from hoi_core.layout.product import Product
from hoi_core.layout.view import View
from hoi_core.models.codecs import Codec, group_frames, load_codec
from hoi_core.models.image_encoder import ImageEncoder
from hoi_core.recipe import Recipe, Stage
from hoi_core.store import locate

# condition (B, C, T, h, w); hole (B, M, T, h, w), 1 = generate; for Wan's image branch, image (B, 257, 1280).
# Training adds latents (B, C, T, h, w), the answer. A key frame has T = 1.
Tensors: TypeAlias = dict[str, Tensor]


@dataclass(frozen=True)
class Window:
    """F frames as the model sees them. Pixels are (1, 3, F, h, w) in [-1, 1]."""

    source: Tensor
    product: Tensor  # the photo, placed on grey
    hole: Tensor  # (1, 1, F, h, w)

    @classmethod
    def seen(cls, crops: Frame, indices: list[int], layout: Layout, view: View) -> "Window":
        """`crops` (F, h, w, 3) are the frames `indices`, already cropped to `view`."""
        product = np.stack([_on_grey(layout.product.draw(layout.boxes[index], view)) for index in indices])
        hole = np.stack([layout.holes.weights(index, view) for index in indices])
        return cls(to_pixels(crops), _channels_first(product), torch.from_numpy(hole)[None, None])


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
        self.codecs: dict[Stage, Codec] = {
            stage: load_codec(stage, recipe.model_of(stage), locate(folder) if folder else None, device)
            for stage, folder in folders.items()
        }
        self.image_encoder = ImageEncoder(folders["video"], device) if folders["video"] else None

    def keyframe(self, window: Window, product: Product, with_answer: bool = False) -> Tensors:
        """For the window's first frame, on a canvas that has the product's photo intact on the left."""
        height, width = window.source.shape[-2:]
        panel = _panel(product, panel_width(width, self.recipe.keyframe.panel), height)
        source, placed, hole = (
            torch.cat([left, right[:, :, :1]], dim=-1).to(self.device)
            for left, right in ((panel, window.source), (panel, window.product), (0 * panel[:, :1], window.hole))
        )
        codec = self.codecs["keyframe"]
        # FLUX Fill takes the mask at full resolution, a channel for each pixel of a latent cell.
        cells = rearrange(hole, "b 1 t (h y) (w x) -> b (y x) t h w", y=codec.stride, x=codec.stride)
        tensors = {"condition": self._fuse(codec, source, placed, hole, cells), "hole": cells}
        return tensors | {"latents": codec.encode(source)} if with_answer else tensors

    def video(self, window: Window, key_frame: Frame, with_answer: bool = False) -> Tensors:
        """`key_frame` (h, w, 3) is frame 0, and is known everywhere."""
        source = torch.cat([to_pixels(key_frame[None]), window.source[:, :, 1:]], dim=2).to(self.device)
        hole = torch.cat([0 * window.hole[:, :, :1], window.hole[:, :, 1:]], dim=2).to(self.device)
        codec = self.codecs["video"]
        # Wan takes the mask at latent resolution, a channel for each frame of a group. Time is never resampled.
        cells = reduce(group_frames(hole), "b 1 t g (h y) (w x) -> b g t h w", "mean", y=codec.stride, x=codec.stride)
        tensors = {"condition": self._fuse(codec, source, window.product.to(self.device), hole, cells), "hole": cells}
        if self.image_encoder:
            tensors["image"] = self.image_encoder(key_frame)
        return tensors | {"latents": codec.encode(window.source.to(self.device))} if with_answer else tensors

    def _fuse(self, codec: Codec, source: Tensor, product: Tensor, hole: Tensor, cells: Tensor) -> Tensor:
        masked = codec.encode(source * (1 - hole))  # 0 is grey
        if not self.recipe.fusion:
            return masked
        return torch.lerp(masked, codec.encode(product), cells.mean(dim=1, keepdim=True))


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
