"""Embeds the constant prompts, once, so that neither training nor rendering loads a text encoder."""

from pathlib import Path
from typing import Any

import torch

from hoi_core.errors import InputError
from hoi_core.models.architecture import WAN_TEXT_TOKENS
from hoi_core.models.conditioning import Tensors
from hoi_core.models.loading import load_strictly
from hoi_core.recipe import Dit, Recipe, Stage, Vace

ENCODER_PARTS: dict[Stage, tuple[str, ...]] = {
    "keyframe": ("vae",),
    "video": ("vae", "image_encoder", "image_processor"),
}
TEXT_PARTS: dict[Stage, tuple[str, ...]] = {
    "keyframe": ("tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2"),
    "video": ("tokenizer", "text_encoder"),
}


@torch.no_grad()
def embed_prompts(stage: Stage, recipe: Recipe, folder: Path) -> Tensors:
    """The prompt and the negative prompt, as the base model's own pipeline embeds them. Two texts: a CPU will do."""
    from transformers import CLIPTextModel, T5EncoderModel

    if stage == "video":
        return {"text": embed_for_wan(recipe.video, folder)}
    model, clip = recipe.keyframe, load_strictly(CLIPTextModel, folder / "text_encoder")
    pooled = clip(_tokens(model, folder / "tokenizer", clip.config.max_position_embeddings).input_ids).pooler_output
    t5 = load_strictly(T5EncoderModel, folder / "text_encoder_2")
    return {"text": t5(_tokens(model, folder / "tokenizer_2", model.text_tokens).input_ids)[0], "pooled": pooled}


@torch.no_grad()
def embed_for_wan(model: Dit | Vace, folder: Path) -> torch.Tensor:
    """(2, 512, D)"""
    from transformers import UMT5EncoderModel

    umt5 = load_strictly(UMT5EncoderModel, folder / "text_encoder")
    if not torch.equal(umt5.encoder.embed_tokens.weight, umt5.shared.weight):
        raise InputError(f"{folder / 'text_encoder'} loaded with untied token embeddings: upgrade transformers")
    encoded = _tokens(model, folder / "tokenizer", WAN_TEXT_TOKENS)
    # Wan takes no attention mask, and expects zeros in the padding.
    embedded: torch.Tensor = umt5(encoded.input_ids, encoded.attention_mask)[0] * encoded.attention_mask[..., None]
    return embedded


def _tokens(model: Dit | Vace, folder: Path, length: int) -> Any:
    from transformers import AutoTokenizer

    texts = [" ".join(text.split()) for text in (model.prompt, model.negative_prompt)]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer(texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
