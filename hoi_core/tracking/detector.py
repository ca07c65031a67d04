"""Any object detector that transformers can load, with a fixed vocabulary or an open one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from hoi_core.arrays import Frame
from hoi_core.errors import ModelError
from hoi_core.models.loading import LOAD_LOCK, from_pretrained, loading
from hoi_core.tracking.target import Box

PEOPLE = ("person", "hand")
# What an open vocabulary is asked for when the user names nothing.
ANY_PRODUCT = ("product", "bottle", "cup", "box", "bag", "toy", "phone", "tool")
MIN_SCORE = 0.25
# Open vocabularies score a phrase low even where they are right, so each is measured against its own best box.
MIN_OPEN_SCORE, MIN_SHARE_OF_BEST = 0.02, 0.3


@dataclass(frozen=True)
class Detection:
    box: Box
    label: str
    score: float


class Detector:
    """An object detector that loads on first use. `field` is the recipe field that names it, for messages."""

    def __init__(self, name: str, field: str, device: torch.device) -> None:
        self.name, self.field, self.device = name, field, device

    @property
    def takes_text(self) -> bool:
        return bool(self._pipeline.task == "zero-shot-object-detection")

    def find(self, frame: Frame, text: str) -> list[Detection]:
        if not self.takes_text:
            raise ModelError(f"{self.field} {self.name} has a fixed vocabulary, so it cannot look for {text!r}")
        return self.detect(frame, [text])

    def detect(self, frame: Frame, phrases: Sequence[str] = (*PEOPLE, *ANY_PRODUCT)) -> list[Detection]:
        """The detections on a frame, best first. A fixed vocabulary ignores `phrases`."""
        image = Image.fromarray(frame)
        if self.takes_text:
            found = self._pipeline(image, candidate_labels=list(phrases), threshold=MIN_OPEN_SCORE)
            best = {hit["label"]: hit["score"] for hit in sorted(found, key=lambda hit: hit["score"])}
            found = [hit for hit in found if hit["score"] >= MIN_SHARE_OF_BEST * best[hit["label"]]]
        else:
            found = self._pipeline(image, threshold=MIN_SCORE)
        detections = []
        for hit in sorted(found, key=lambda hit: -hit["score"]):
            x0, x1 = (min(max(hit["box"][edge], 0), image.width) for edge in ("xmin", "xmax"))
            y0, y1 = (min(max(hit["box"][edge], 0), image.height) for edge in ("ymin", "ymax"))
            if x1 - x0 >= 4 and y1 - y0 >= 4:
                detections.append(Detection((x0, y0, x1, y1), hit["label"], hit["score"]))
        return detections

    @cached_property
    def _pipeline(self) -> Any:
        what = f"{self.field} {self.name}"
        with LOAD_LOCK, loading(what):
            import transformers

            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            parts = {}
            if type(config) in transformers.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING:
                task, model_class = "zero-shot-object-detection", transformers.AutoModelForZeroShotObjectDetection
                parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(self.name)
            else:
                task, model_class = "object-detection", transformers.AutoModelForObjectDetection
            model = from_pretrained(model_class, self.name, what, trust_remote_code=False)
            processor = transformers.AutoImageProcessor.from_pretrained(self.name)
            return transformers.pipeline(task, model=model, image_processor=processor, device=self.device, **parts)
