"""What the generators share that run published weights through diffusers' own pipelines."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image, ImageOps
from torch.utils.flop_counter import FlopCounterMode

from hoi_core.layout.product import Product
from hoi_core.models.acceleration import attention_for, published_dtype
from hoi_core.models.family import Config
from hoi_core.models.loading import ModelRef, fetch, fetch_as, revision_of, weights_identity
from hoi_core.models.text import Prompt, TextEncoder, described
from hoi_core.recipe import Base, Recipe
from hoi_core.render.generator import DiffusionGenerator, SwapInputs

PACK_SHOT_MARGIN = 0.06


class PipelineGenerator(DiffusionGenerator):
    encoder: ClassVar[type[TextEncoder]]
    configs: ClassVar[dict[str, Config]]  # published DiTs' departures from their class's defaults, for planning offline

    def __init__(self, recipe: Recipe, base: Base, templates: list[str]) -> None:
        """`templates` are the prompt and, with guidance, the negative prompt."""
        super().__init__(recipe)
        self.base, self._templates, self._weights = base, templates, weights_identity(base)
        self.downloads = [ModelRef(base.model, revision_of(base), "transformer/config.json")]

    @abstractmethod
    def build_pipeline(self, folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
        """The pipeline from a checkpoint's `transformer/` and `vae/`, with no text encoder."""

    def prompts(self, description: str | None) -> list[Prompt]:
        return [
            Prompt(described(text, description), self.encoder, self.base, self._weights) for text in self._templates
        ]

    def load(self, device: torch.device) -> None:
        self.device, self.dtype = device, published_dtype(device)
        self.pipeline = self.build_pipeline(
            fetch_as(self.base, self._weights, "transformer", "vae"), self.dtype, device
        )
        self.pipeline.set_progress_bar_config(disable=True)
        self._attention = attention_for(self.recipe.rendering, device, self.dtype)

    def embeddings(self, inputs: SwapInputs) -> dict[str, torch.Tensor]:
        """The pipeline's arguments for this product's prompts."""
        assert inputs.embedded
        embedded = [inputs.embedded(prompt).to(self.device, self.dtype) for prompt in self.prompts(inputs.description)]
        return dict(zip(("prompt_embeds", "negative_prompt_embeds"), embedded, strict=False))

    def run_pipeline(self, arguments: dict[str, Any], seed: int) -> Any:
        from diffusers.models.attention_dispatch import attention_backend

        with attention_backend(self._attention):
            return self.pipeline(**arguments, generator=torch.Generator().manual_seed(seed), output_type="pt")

    def meta_transformer(self, model_class: Any) -> Any:
        """The DiT without weights."""
        config = self.configs.get(self.base.model)
        if config is None:
            config = model_class.load_config(fetch(self.base, "transformer", files=("config.json",)) / "transformer")
        with torch.device("meta"):
            return model_class.from_config(config)


def flops_of_pass(transformer: Any, **shapes: tuple[int, ...]) -> float:
    """Counts one forward pass of a DiT on the meta device, with arguments of these shapes."""
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        transformer(**{name: torch.zeros(shape) for name, shape in shapes.items()})
    return float(counter.get_total_flops())


def on_white(product: Product, size: tuple[int, int], margin: float) -> Image.Image:
    """The cut-out as a pack shot. `margin` is a share of the shorter side."""
    border = round(margin * min(size))
    photo = ImageOps.expand(ImageOps.pad(product.image, (size[0] - 2 * border, size[1] - 2 * border)), border)
    return Image.alpha_composite(Image.new("RGBA", size, "white"), photo).convert("RGB")
