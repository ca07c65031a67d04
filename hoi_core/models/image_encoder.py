"""The CLIP embedding of the key frame, for Wan's image branch."""

from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from hoi_core.arrays import Frame
from hoi_core.models.loading import load_strictly


class ImageEncoder:
    def __init__(self, folder: Path, device: torch.device) -> None:
        import transformers

        # Checkpoints differ in whether they keep CLIP's projection, which Wan does not use.
        config = transformers.CLIPVisionConfig.from_pretrained(folder / "image_encoder")
        projects = "CLIPVisionModelWithProjection" in (config.architectures or ())
        model_class = transformers.CLIPVisionModelWithProjection if projects else transformers.CLIPVisionModel
        self.model = load_strictly(model_class, folder / "image_encoder").to(device)
        self.processor = transformers.CLIPImageProcessor.from_pretrained(folder / "image_processor")

    @torch.no_grad()
    def __call__(self, frame: Frame) -> Tensor:
        """(1, 257, 1280) at full size: the last layer but one."""
        pixels = self.processor(images=Image.fromarray(frame), return_tensors="pt").to(self.model.device)
        embedding: Tensor = self.model(**pixels, output_hidden_states=True).hidden_states[-2]
        return embedding
