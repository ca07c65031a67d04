"""An autoencoder turns pixels (B, 3, 1+4k, H, W) in [-1, 1] into latents (B, C, 1+k, H/stride, W/stride) and back."""

import itertools
from typing import Protocol

import torch
from einops import rearrange
from scipy.fft import dct
from torch import Tensor

GROUP = 4  # frames to a latent, after frame 0, which has its own


class Autoencoder(Protocol):
    channels: int

    def encode(self, pixels: Tensor) -> Tensor: ...
    def decode(self, latents: Tensor) -> Tensor: ...


def group_frames(video: Tensor) -> Tensor:
    """(B, C, 1+4k, H, W) -> (B, C, 1+k, 4, H, W). Frame 0 fills the first group alone."""
    if video.shape[2] % GROUP != 1:
        raise ValueError(f"a window has 1+4k frames, not {video.shape[2]}")
    padded = torch.cat([video[:, :, :1].expand(-1, -1, GROUP - 1, -1, -1), video], dim=2)
    return rearrange(padded, "b c (t g) h w -> b c t g h w", g=GROUP)


class CosineAutoencoder:
    """The lowest cosine frequencies in space of each 4x4x4 block, in luma and chroma: a VAE's shapes with no weights.

    All frequencies in time are kept. Without them, whatever moves would jump at every fourth frame.
    """

    stride = 4
    gain = 0.25  # brings the block's mean to about unit variance

    def __init__(self, channels: int, moving: bool) -> None:
        self.channels = channels
        cosines = torch.from_numpy(dct(torch.eye(4).numpy(), norm="ortho", axis=0))  # (frequency, position)
        colours = torch.nn.functional.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]), dim=1)

        def coarseness(index: tuple[int, ...]) -> float:
            colour, row, column, _ = index
            return (0, 1.6, 1.9)[colour] + (row**2 + column**2) ** 0.5 * (1.15 if colour else 1)

        indices = itertools.product(range(3), range(4), range(4), range(GROUP if moving else 1))
        kept = sorted(indices, key=coarseness)[:channels]
        # (C, 3, 4, 4, 4), orthonormal: error in latents is error in pixels.
        self.basis = torch.stack(
            [torch.einsum("c,g,y,x->cgyx", colours[c], cosines[t], cosines[y], cosines[x]) for c, y, x, t in kept]
        )

    def encode(self, pixels: Tensor) -> Tensor:
        blocks = rearrange(group_frames(pixels), "b c t g (h y) (w x) -> b t h w (c g y x)", y=4, x=4)
        return rearrange(self.gain * blocks @ self.basis.flatten(1).T.to(blocks), "b t h w k -> b k t h w")

    def decode(self, latents: Tensor) -> Tensor:
        blocks = rearrange(latents, "b k t h w -> b t h w k") @ self.basis.flatten(1).to(latents) / self.gain
        frames = rearrange(blocks, "b t h w (c g y x) -> b c (t g) (h y) (w x)", g=GROUP, y=4, x=4)
        return torch.cat([frames[:, :, :GROUP].mean(2, keepdim=True), frames[:, :, GROUP:]], dim=2).clamp(-1, 1)
