"""Any object detector that transformers can load, with a fixed vocabulary or an open one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from PIL import Image

from hoi_core.arrays import Frame
from hoi_core.errors import ModelError
from hoi_core.models.loading import LOAD_LOCK, from_pretrained, loading
from hoi_core.tracking.precision import native_autocast
from hoi_core.tracking.target import Box

MIN_SCORE = 0.25
# Open vocabularies score a phrase low even where they are right, so each is measured against its own best box.
MIN_OPEN_SCORE, MIN_SHARE_OF_BEST = 0.02, 0.3
SCORES_EACH_PHRASE = ("owlvit", "owlv2")  # model types whose one pass over an image answers every phrase


@dataclass(frozen=True)
class Detection:
    box: Box
    label: str
    score: float


class _Parts(NamedTuple):
    model: Any
    processor: Any
    tokenizer: Any  # None for a fixed vocabulary


class Detector:
    """An object detector that loads on first use. `field` is the recipe field that names it, for messages."""

    def __init__(self, name: str, field: str, device: torch.device) -> None:
        self.name, self.field, self.device = name, field, device

    @property
    def takes_text(self) -> bool:
        return self._parts.tokenizer is not None

    def find(self, frame: Frame, *phrases: str) -> list[Detection]:
        """Like `detect`, but a fixed vocabulary is refused."""
        if not self.takes_text:
            raise ModelError(f"{self.field} {self.name} has a fixed vocabulary, so it cannot look for {phrases[0]!r}")
        return self.detect(frame, phrases)

    def detect(self, frame: Frame, phrases: Sequence[str]) -> list[Detection]:
        """The detections on a frame, best first. A fixed vocabulary ignores `phrases`."""
        image = Image.fromarray(frame)
        if self.takes_text:
            found = self._detect_phrases(image, list(phrases))
            best = {hit.label: hit.score for hit in sorted(found, key=lambda hit: hit.score)}
            found = [hit for hit in found if hit.score >= MIN_SHARE_OF_BEST * best[hit.label]]
        else:
            inputs = self._parts.processor(images=image, return_tensors="pt")
            found = self._decode(self._forward(inputs), image, MIN_SCORE)
        return sorted(found, key=lambda hit: -hit.score)

    def _detect_phrases(self, image: Image.Image, phrases: list[str]) -> list[Detection]:
        model, processor, tokenizer = self._parts
        pixels, found = processor(images=image, return_tensors="pt"), []
        if model.config.model_type in SCORES_EACH_PHRASE:
            outputs = self._forward(
                {**pixels, **tokenizer(phrases, padding=True, truncation=True, return_tensors="pt")}
            )
            for column, phrase in enumerate(phrases):
                own = SimpleNamespace(logits=outputs.logits[..., [column]], pred_boxes=outputs.pred_boxes)
                found += self._decode(own, image, MIN_OPEN_SCORE, phrase)
        else:
            for phrase in phrases:
                outputs = self._forward({**pixels, **tokenizer(phrase, return_tensors="pt")})
                found += self._decode(outputs, image, MIN_OPEN_SCORE, phrase)
        return found

    def _forward(self, inputs: Mapping[str, torch.Tensor]) -> SimpleNamespace:
        """The model's `logits` (1, Q, classes) and `pred_boxes` (1, Q, 4), in float32."""
        with torch.inference_mode(), native_autocast(self.device):
            outputs = self._parts.model(**{name: tensor.to(self.device) for name, tensor in inputs.items()})
        return SimpleNamespace(logits=outputs.logits.float().cpu(), pred_boxes=outputs.pred_boxes.float().cpu())

    def _decode(
        self, outputs: SimpleNamespace, image: Image.Image, threshold: float, phrase: str | None = None
    ) -> list[Detection]:
        """The boxes above `threshold`, clipped to the image and labelled with `phrase`, or else by the vocabulary."""
        model, processor, _ = self._parts
        size = torch.tensor([image.size[::-1]])
        (hits,) = processor.post_process_object_detection(outputs, threshold=threshold, target_sizes=size)
        boxes = hits["boxes"].numpy().clip(0, image.size * 2).round().astype(int).tolist()
        return [
            Detection((x0, y0, x1, y1), phrase or model.config.id2label[int(label)], float(score))
            for (x0, y0, x1, y1), label, score in zip(boxes, hits["labels"], hits["scores"], strict=True)
            if x1 - x0 >= 4 and y1 - y0 >= 4
        ]

    @cached_property
    def _parts(self) -> _Parts:
        what = f"{self.field} {self.name}"
        with LOAD_LOCK, loading(what):
            import transformers

            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            if type(config) in transformers.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING:
                model_class = transformers.AutoModelForZeroShotObjectDetection
                tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
            else:
                model_class, tokenizer = transformers.AutoModelForObjectDetection, None
            model = from_pretrained(model_class, self.name, what, trust_remote_code=False)
            return _Parts(model.to(self.device), transformers.AutoImageProcessor.from_pretrained(self.name), tokenizer)
