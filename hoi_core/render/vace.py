"""The paper's strongest baseline, VACE, through diffusers' own pipeline. It needs no training."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from einops import rearrange
from PIL import Image, ImageOps
from torch.utils.flop_counter import FlopCounterMode

from hoi_core.arrays import Frame
from hoi_core.layout.placement import Layout
from hoi_core.models.architecture import WAN_TEXT_TOKENS
from hoi_core.models.autoencoder import GROUP
from hoi_core.models.conditioning import Tensors, Window, to_frames, to_pixels
from hoi_core.models.loading import fetch, load_strictly
from hoi_core.models.prompts import TEXT_PARTS, embed_for_wan
from hoi_core.recipe import Recipe
from hoi_core.render.steps import WindowTask
from hoi_core.render.windowed import Posed, WindowedRenderer


class VaceRenderer(WindowedRenderer):
    makes_keyframes = False

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        import diffusers

        self._recipe, settings = recipe, recipe.vace
        folder = fetch(settings.base, "transformer", "vae", *TEXT_PARTS["video"])
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self._prompts = embed_for_wan(settings, folder).to(device)
        self.pipeline = diffusers.WanVACEPipeline(
            tokenizer=None,
            text_encoder=None,
            vae=load_strictly(diffusers.AutoencoderKLWan, folder / "vae").to(device),
            transformer=load_strictly(diffusers.WanVACETransformer3DModel, folder / "transformer", dtype).to(device),
            scheduler=diffusers.UniPCMultistepScheduler(
                prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=settings.shift
            ),
        )
        self.pipeline.set_progress_bar_config(disable=True)

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    def tell(self, step: WindowTask, window: Window, opener: Frame | None, layout: Layout) -> Tensors:
        """VACE encodes the pixels under its mask too, so they are grey, or the old object would leak."""
        mask = (window.hole > 0).float()
        video = window.source * (1 - mask)
        if opener is not None:
            video[:, :, :1], mask[:, :, :1] = to_pixels(opener[None]), 0
        photo = ImageOps.pad(layout.product.image, step.view.size)
        on_white = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo).convert("RGB")
        return {"video": video, "mask": mask, "photo": torch.from_numpy(np.array(on_white))}

    def paint(self, batch: Sequence[Posed]) -> Iterator[torch.Tensor]:
        for posed in batch:  # the pipeline takes one video a call
            frames, height, width = posed.crops.shape[:3]
            video, mask = (
                [Image.fromarray(frame) for frame in to_frames(pixels)]  # it misreads the size of arrays
                for pixels in (posed.given["video"], 2 * posed.given["mask"].expand(-1, 3, -1, -1, -1) - 1)
            )
            result = self.pipeline(
                video=video,
                mask=mask,
                reference_images=[Image.fromarray(posed.given["photo"].numpy())],
                prompt_embeds=self._prompts[:1],
                negative_prompt_embeds=self._prompts[1:],
                height=height,
                width=width,
                num_frames=frames,
                num_inference_steps=self.recipe.vace.steps,
                guidance_scale=self.recipe.vace.guidance,
                generator=torch.Generator().manual_seed(posed.seed),
                output_type="pt",
            ).frames
            yield 2 * rearrange(result, "1 f c h w -> 1 c f h w") - 1


def vace_tokens(recipe: Recipe, bucket: tuple[int, int]) -> int:
    """The photo is one more latent frame."""
    return (2 + recipe.views.window // GROUP) * bucket[0] * bucket[1] // 256


def vace_flops(recipe: Recipe, bucket: tuple[int, int]) -> float:
    """One pass over a whole window, on the meta device."""
    from diffusers import WanVACETransformer3DModel

    config = WanVACETransformer3DModel.load_config(
        fetch(recipe.vace.base, "transformer", files=("config.json",)) / "transformer"
    )
    grid = (2 + recipe.views.window // GROUP, bucket[1] // 8, bucket[0] // 8)
    with torch.device("meta"), torch.no_grad():
        transformer = WanVACETransformer3DModel.from_config(config)
        with FlopCounterMode(display=False) as counter:
            transformer(
                hidden_states=torch.zeros(1, transformer.config.in_channels, *grid),
                timestep=torch.zeros(1),
                encoder_hidden_states=torch.zeros(1, WAN_TEXT_TOKENS, transformer.config.text_dim),
                control_hidden_states=torch.zeros(1, transformer.config.vace_in_channels, *grid),
            )
    return float(counter.get_total_flops())
