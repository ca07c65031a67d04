"""A DiT's configuration: where it comes from, whether it fits the recipe, and the model that it describes."""

import inspect
import json
from typing import Any

import torch
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.models.autoencoder import GROUP, stride_of
from hoi_core.models.conditioning import Tensors, panel_width
from hoi_core.models.loading import fetch
from hoi_core.models.tensor_files import TensorFiles
from hoi_core.recipe import Recipe, Stage
from hoi_core.store import locate

Config = dict[str, Any]
WAN_TEXT_TOKENS = 512  # Wan's cross-attention takes whatever precedes the last 512 tokens for the image
CLIP_TOKENS = 257

# The built-in recipes' base models, as departures from diffusers' defaults, so that planning needs no hub access.
_WAN_I2V = {"in_channels": 36, "image_dim": 1280}
PUBLISHED: dict[str, Config] = {
    "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": _WAN_I2V | {"added_kv_proj_dim": 5120},
    "weizhou03/Wan2.1-Fun-1.3B-InP-Diffusers": _WAN_I2V
    | {"added_kv_proj_dim": 1536, "num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960},
    "black-forest-labs/FLUX.1-dev": {"guidance_embeds": True},
    "black-forest-labs/FLUX.1-Fill-dev": {"guidance_embeds": True, "in_channels": 384, "out_channels": 64},
    "black-forest-labs/FLUX.1-schnell": {},
}


def transformer_class(stage: Stage) -> Any:
    from diffusers import FluxTransformer2DModel, WanTransformer3DModel

    return FluxTransformer2DModel if stage == "keyframe" else WanTransformer3DModel


def config_of(stage: Stage, recipe: Recipe, folder: UPath | None = None) -> Config:
    """Every argument of the stage's DiT: from `folder`'s `transformer/` if given, else as the recipe says."""
    model = recipe.model_of(stage)
    if folder is None and model.base and model.base.model not in PUBLISHED:
        folder = locate(fetch(model.base, "transformer", files=("config.json",)))
    if folder:
        stored = json.loads((folder / "transformer" / "config.json").read_bytes())
        given = {name: value for name, value in stored.items() if not name.startswith("_")}
    else:
        given = PUBLISHED[model.base.model] if model.base else model.transformer or {}
    model_class = transformer_class(stage)
    defaults = {name: argument.default for name, argument in inspect.signature(model_class).parameters.items()}
    if unknown := sorted(set(given) - set(defaults)):
        raise InputError(f"{stage}: {model_class.__name__} has no setting {', '.join(unknown)}")
    config: Config = json.loads(json.dumps(defaults | given))
    _check_channels(stage, recipe, config)
    return config


def _check_channels(stage: Stage, recipe: Recipe, config: Config) -> None:
    channels = recipe.model_of(stage).codec.channels
    if stage == "video":
        needed, reason = (2 * channels + GROUP, channels), "Wan's image-to-video layout"
    else:
        as_channels = recipe.keyframe.conditioning == "channels"
        width = 2 * channels + stride_of(recipe.keyframe) ** 2 if as_channels else channels
        needed, reason = (4 * width, 4 * channels), f"conditioning: {recipe.keyframe.conditioning}"
    found = (config["in_channels"], config["out_channels"] or config["in_channels"])
    if found != needed:
        raise InputError(
            f"{stage}: {reason} with {channels} latent channels needs in_channels {needed[0]} and "
            f"out_channels {needed[1]}, but the DiT has {found[0]} and {found[1]}"
        )


def build_empty(stage: Stage, config: Config) -> Any:
    """Parameters on the meta device, but real buffers: nothing would restore Wan's rotary tables later."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        return transformer_class(stage)(**config)


def check_weights(stage: Stage, config: Config, weights: TensorFiles, source: str) -> None:
    """Refuses weights that are not exactly the model's."""
    wanted = {name: parameter.shape for name, parameter in build_empty(stage, config).named_parameters()}
    # Wan's published files carry a norm that the model never uses.
    stored = {name: shape for name, shape in weights.shapes().items() if "norm_added_q" not in name or name in wanted}
    problems = {
        "missing": wanted.keys() - stored.keys(),
        "unexpected": stored.keys() - wanted.keys(),
        "misshapen": {name for name in wanted.keys() & stored.keys() if wanted[name] != stored[name]},
    }
    for problem, names in problems.items():
        if names:
            raise InputError(f"{source} has {len(names)} {problem} weights for the {stage} DiT, such as {min(names)}")


def blank_prompts(stage: Stage, recipe: Recipe, config: Config) -> Tensors:
    """Zeros in the shapes of the embedded prompts. A DiT from scratch has no text encoder, so it is given these."""
    is_pretrained = recipe.model_of(stage).base is not None
    if stage == "video":
        return {"text": torch.zeros(2, WAN_TEXT_TOKENS if is_pretrained else 1, config["text_dim"])}
    text = torch.zeros(2, recipe.keyframe.text_tokens if is_pretrained else 1, config["joint_attention_dim"])
    return {"text": text, "pooled": torch.zeros(2, config["pooled_projection_dim"])}


def sample_shapes(stage: Stage, recipe: Recipe, config: Config, bucket: tuple[int, int]) -> dict[str, tuple[int, ...]]:
    """The shapes of one training sample's tensors, without the batch."""
    model, (width, height) = recipe.model_of(stage), bucket
    stride = stride_of(model)
    if stage == "video":
        grid, hole_channels = (1 + recipe.views.window // GROUP, height // stride, width // stride), GROUP
    else:
        grid = (1, height // stride, (panel_width(width, recipe.keyframe.panel) + width) // stride)
        hole_channels = stride**2
    shapes = dict.fromkeys(("latents", "condition"), (model.codec.channels, *grid)) | {"hole": (hole_channels, *grid)}
    return {**shapes, "image": (CLIP_TOKENS, config["image_dim"])} if config.get("image_dim") else {**shapes}


def token_count(stage: Stage, recipe: Recipe, config: Config, bucket: tuple[int, int]) -> int:
    """Image tokens that one sample puts through the DiT."""
    _, frames, height, width = sample_shapes(stage, recipe, config, bucket)["latents"]
    copies = 2 if stage == "keyframe" and recipe.keyframe.conditioning == "tokens" else 1
    return copies * frames * height * width // 4
