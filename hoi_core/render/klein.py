"""Key frames with no training: FLUX.2 klein repaints the draft's hole, and the most faithful of several is kept."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image

from hoi_core.arrays import Boxes, Frame
from hoi_core.effects import Affects
from hoi_core.layout.hole import Holes
from hoi_core.layout.product import Product
from hoi_core.layout.view import View, keyframe_view
from hoi_core.metrics.checks import embed_close_up, embed_photo
from hoi_core.metrics.extractors import Dino
from hoi_core.models.conditioning import Window, to_frames
from hoi_core.models.family import Bucket, Config
from hoi_core.models.klein import KLEIN_4B, TEXT_TOKENS, TOKEN_SIDE, Qwen3Encoder
from hoi_core.models.loading import ModelRef, load_strictly, loading
from hoi_core.recipe import Recipe
from hoi_core.render.draft import DraftGenerator
from hoi_core.render.generator import SwapInputs
from hoi_core.render.published import PACK_SHOT_MARGIN, PipelineGenerator, flops_of_pass, on_white
from hoi_core.render.tasks import WindowTask
from hoi_core.store import fingerprint, seed_from


class KleinInputs(NamedTuple):
    arguments: dict[str, Any]  # the pipeline's
    product: Product
    box: Boxes  # (5,) the product's, in the view's pixels


class KleinGenerator(PipelineGenerator):
    """Its DiT never sees the mask, so the draft is what tells it where the product goes, and how large."""

    kind, label, pixels, needs_hands = "pretrained", "FLUX.2 klein", Affects.PRETRAINED_KEYFRAME_PIXELS, True
    encoder = Qwen3Encoder
    configs: ClassVar[dict[str, Config]] = {"black-forest-labs/FLUX.2-klein-4B": KLEIN_4B}

    def __init__(self, recipe: Recipe) -> None:
        self.settings = settings = recipe.pretrained.keyframe
        super().__init__(recipe, settings.base, [settings.prompt])
        self.identity = fingerprint(self.label, self._weights)
        if settings.seeds > 1:
            self.downloads.append(ModelRef(settings.judge, None, "config.json"))

    def view(self, usual: View, holes: Holes, index: int) -> View:
        return keyframe_view(holes.bounds[index], holes.shape, self.settings.side)

    def scene(self, source: Frame, index: int, inputs: SwapInputs) -> Frame:
        return DraftGenerator(self.recipe).draw(source, index, inputs)

    def load(self, device: torch.device) -> None:
        with loading(f"pretrained.keyframe.judge {self.settings.judge}"):
            self._judge = Dino(self.settings.judge, str(device)) if self.settings.seeds > 1 else None
        super().load(device)

    def build_pipeline(self, folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
        import diffusers

        return diffusers.Flux2KleinInpaintPipeline(
            tokenizer=None,
            text_encoder=None,
            vae=load_strictly(diffusers.AutoencoderKLFlux2, folder / "vae", dtype).to(device),
            transformer=load_strictly(diffusers.Flux2Transformer2DModel, folder / "transformer", dtype).to(device),
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
            is_distilled=True,
        )

    def condition(self, window: Window, first_frame: Frame | None, inputs: SwapInputs, task: WindowTask) -> KleinInputs:
        layout, view, settings = inputs.layout, task.view, self.settings
        box = layout.boxes[task.frames.start].copy()
        box[:4] = (box[:4] - (view.x, view.y, 0, 0)) / np.tile(view.pixel, 2)
        arguments = self.embeddings(inputs) | {
            "image": Image.fromarray(to_frames(window.source)[0]),
            "mask_image": Image.fromarray(255 * (window.hole[0, 0, 0] > 0).numpy().astype(np.uint8)),
            "image_reference": on_white(layout.product, (settings.side, settings.side), PACK_SHOT_MARGIN),
            "strength": settings.strength,
            "num_inference_steps": settings.steps,
            "guidance_scale": 1.0,
        }
        return KleinInputs(arguments, layout.product, box)

    def pictures(self, cond: KleinInputs) -> list[Image.Image]:
        return [cond.arguments[name] for name in ("image", "mask_image", "image_reference")]

    def generate(self, conds: Sequence[KleinInputs], seeds: Sequence[int]) -> Iterator[torch.Tensor]:
        for cond, seed in zip(conds, seeds, strict=True):
            draws = [seed, *(seed_from(seed, number) for number in range(1, self.settings.seeds))]
            drawn = [2 * self.run_pipeline(cond.arguments, one).images[:, :, None].float() - 1 for one in draws]
            yield drawn[self._most_faithful(drawn, cond)]

    def tokens(self, bucket: Bucket) -> int:
        """The view, the draft and the photo, whatever the windows' bucket."""
        return 3 * (self.settings.side // TOKEN_SIDE) ** 2

    def flops(self, bucket: Bucket) -> float:
        from diffusers import Flux2Transformer2DModel

        config = (transformer := self.meta_transformer(Flux2Transformer2DModel)).config
        one_pass = flops_of_pass(
            transformer,
            hidden_states=(1, self.tokens(bucket), config.in_channels),
            timestep=(1,),
            encoder_hidden_states=(1, TEXT_TOKENS, config.joint_attention_dim),
            img_ids=(self.tokens(bucket), 4),
            txt_ids=(TEXT_TOKENS, 4),
        )
        return self.settings.seeds * math.ceil(self.settings.steps * self.settings.strength) * one_pass

    def _most_faithful(self, drawn: list[torch.Tensor], cond: KleinInputs) -> int:
        """The one whose close-up is most like the photo, as for the check `fidelity`."""
        if not self._judge:
            return 0
        photo = embed_photo(self._judge, cond.product)
        return int(np.argmax([embed_close_up(self._judge, to_frames(one)[0], cond.box) @ photo for one in drawn]))
