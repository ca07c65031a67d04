"""The starting weights of a DiT that has no base model."""

import torch
from torch import Tensor

from hoi_core.models.architecture import Config, transformer_class
from hoi_core.recipe import Stage


def fresh_weights(stage: Stage, config: Config, seed: int) -> dict[str, Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        weights: dict[str, Tensor] = transformer_class(stage)(**config).state_dict()
    for name in ("proj_out.weight", "proj_out.bias"):  # DiT's own start: predict nothing
        weights[name].zero_()
    # The default suits inputs of unit variance, and most channels of cosine latents are far smaller.
    weights["patch_embedding.weight" if stage == "video" else "x_embedder.weight"] *= 4
    if stage == "video":
        _look_through_time(weights, config)
    return weights


def _look_through_time(weights: dict[str, Tensor], config: Config) -> None:
    """Half of Wan's heads start by attending to their own spot in every frame.

    From a random start, a small model does not find the key frame in thousands of steps. Queries and keys that share
    a bias on the rotary channels of rows and columns, and none on those of time, agree most at the same spot.
    """
    heads, width = config["num_attention_heads"] // 2, config["attention_head_dim"]
    per_axis = 2 * (width // 6)  # a head's channels are time, rows, columns; in pairs, from the highest frequency
    bias = torch.zeros(width)
    for first in (width - 2 * per_axis, width - per_axis) if per_axis >= 4 else ():
        bias[first], bias[first + 2] = 1, 2  # the highest alone would repeat every six tokens
    bias *= 0.6 * (width / 10) ** 0.5
    for block in range(config["num_layers"]):
        for side in "qk":
            weights[f"blocks.{block}.attn1.to_{side}.bias"][: heads * width] = bias.repeat(heads)
            weights[f"blocks.{block}.attn1.to_{side}.weight"][: heads * width] *= 0.3
            weights[f"blocks.{block}.attn1.norm_{side}.weight"][: heads * width] = 2.2
