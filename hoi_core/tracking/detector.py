"""Any object detector that transformers can load, with a fixed vocabulary or an open one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from hoi_core.arrays import Frame
from hoi_core.errors import ModelError
from hoi_core.models.loading import quiet
from hoi_core.tracking.sam import LOADING
from hoi_core.tracking.target import Box

PEOPLE = ("person", "hand")
# What an open vocabulary is asked for when the user names nothing.
ANY_PRODUCT = ("product", "bottle", "cup", "box", "bag", "toy", "phone", "tool")
LEAST_SCORE = 0.25
# Open vocabularies score a phrase low even where they are right, so each is measured against its own best box.
LEAST_OPEN_SCORE, LEAST_SHARE_OF_BEST = 0.02, 0.3


@dataclass(frozen=True)
class Detection:
    box: Box
    label: str
    score: float


class Detector:
    """Loads its weights on first use."""

    def __init__(self, name: str, field: str, device: torch.device) -> None:
        """`field` is the recipe's, for messages."""
        self.name, self.field, self.device = name, field, device

    @property
    def takes_text(self) -> bool:
        return bool(self._pipeline.task == "zero-shot-object-detection")

    def find(self, frame: Frame, text: str) -> list[Detection]:
        if not self.takes_text:
            raise ModelError(f"{self.field} {self.name} has a fixed vocabulary, so it cannot look for {text!r}")
        return self.detect(frame, [text])

    def detect(self, frame: Frame, phrases: Sequence[str] = (*PEOPLE, *ANY_PRODUCT)) -> list[Detection]:
        """Best first. A fixed vocabulary ignores `phrases`."""
        image = Image.fromarray(frame)
        if self.takes_text:
            found = self._pipeline(image, candidate_labels=list(phrases), threshold=LEAST_OPEN_SCORE)
            best = {hit["label"]: hit["score"] for hit in sorted(found, key=lambda hit: hit["score"])}
            found = [hit for hit in found if hit["score"] >= LEAST_SHARE_OF_BEST * best[hit["label"]]]
        else:
            found = self._pipeline(image, threshold=LEAST_SCORE)
        detections = []
        for hit in sorted(found, key=lambda hit: -hit["score"]):
            x0, x1 = (min(max(hit["box"][edge], 0), image.width) for edge in ("xmin", "xmax"))
            y0, y1 = (min(max(hit["box"][edge], 0), image.height) for edge in ("ymin", "ymax"))
            if x1 - x0 >= 4 and y1 - y0 >= 4:
                detections.append(Detection((x0, y0, x1, y1), hit["label"], hit["score"]))
        return detections

    @cached_property
    def _pipeline(self) -> Any:
        with LOADING:
            return self._load()

    def _load(self) -> Any:
        import transformers

        quiet(transformers)
        try:
            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            is_open = type(config) in transformers.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING
            kind = (
                transformers.AutoModelForZeroShotObjectDetection
                if is_open
                else transformers.AutoModelForObjectDetection
            )
            model, report = kind.from_pretrained(
                self.name, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
            parts = {"image_processor": transformers.AutoImageProcessor.from_pretrained(self.name)}
            if is_open:
                parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(self.name)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot load {self.field} {self.name}: {str(error).splitlines()[0]}") from error
        if missing := report["missing_keys"]:
            raise ModelError(f"{self.field} {self.name} is no detector: {len(missing)} weights are missing")
        task = "zero-shot-object-detection" if is_open else "object-detection"
        return transformers.pipeline(task, model=model.eval(), device=self.device, **parts)
