"""The feature extractors behind the metrics. One whose weights do not load is left out, with the reason."""

import logging
import math
import socket
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor
from torch.nn.functional import interpolate, pad

from hoi_core.arrays import Array, Frame
from hoi_core.errors import InputError, ModelError
from hoi_core.models.loading import from_pretrained, quiet
from hoi_core.recipe import Judges
from hoi_core.store import locate, read_file

log = logging.getLogger(__name__)
SIDE = 224
IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]  # mean and deviation
AMT_PIXELS = 1920 * 1080  # its memory grows with their square, so it finds the flow of larger frames on a smaller copy
DOWNLOAD_TIMEOUT = 30  # seconds; a firewall that drops packets would hold a download for ever
CANNOT_LOAD = (OSError, ImportError, UnpicklingError, ValueError, RuntimeError, InputError, SafetensorError)


class Dino:
    """The class token of DINO or DINOv2, for a whole picture whose shorter side is scaled to 224."""

    def __init__(self, name: str, device: str) -> None:
        import transformers

        quiet(transformers)
        self._model = from_pretrained(transformers.AutoModel, name, "it", optional=("pooler.",)).to(device)
        self._options = {"interpolate_pos_encoding": True} if self._model.config.model_type == "vit" else {}

    @torch.no_grad()
    def __call__(self, frame: Frame) -> Array:
        size = [SIDE * side // min(frame.shape[:2]) for side in frame.shape[:2]]
        pixels = interpolate(_as_tensor(frame) / 255, size, mode="bilinear")  # as VBench does, without antialiasing
        pixels = ((pixels - IMAGENET[0]) / IMAGENET[1]).to(self._model.device)
        return self._model(pixels, **self._options).last_hidden_state[0, 0].cpu().numpy()


class Inception:
    """FID's 2048 features, from TensorFlow's 2015 weights."""

    def __init__(self, source: str, device: str) -> None:
        from torchmetrics.image.fid import NoTrainInceptionV3

        weights, self._device = _load_weights(source), device
        with tempfile.TemporaryDirectory() as folder:  # it takes only a pickle's path, so it gets one of our making
            torch.save(weights, path := Path(folder, "inception.pth"))
            self._model = NoTrainInceptionV3("inception-v3-compat", ["2048"], str(path), antialias=False).to(device)

    @torch.no_grad()
    def __call__(self, frame: Frame) -> Array:
        return self._model(_as_tensor(frame).to(self._device))[0].cpu().numpy()


class Amt:
    """AMT's frame interpolator. Its code is non-commercial, so it is used only where users install it."""

    def __init__(self, source: str, device: str) -> None:
        if not find_spec("vbench"):
            raise ModelError("AMT's code (CC BY-NC 4.0) is not installed: `pip install --no-deps vbench`")
        self._model, self._device = import_module("vbench.third_party.amt.networks.AMT-S").Model(), device
        weights = _load_weights(source)
        self._model.load_state_dict(weights.get("state_dict", weights))
        self._model.eval().to(device)

    @torch.no_grad()
    def __call__(self, before: Frame, after: Frame) -> Frame:
        height, width = before.shape[:2]
        shrink = 2 ** max(math.ceil(math.log(height * width / AMT_PIXELS, 4)), 0)
        rows, columns = -height % (16 * shrink), -width % (16 * shrink)
        padding = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
        ends = [pad(_as_tensor(frame) / 255, padding, "replicate").to(self._device) for frame in (before, after)]
        halfway = torch.full((1, 1, 1, 1), 0.5, device=self._device)
        between = self._model(*ends, halfway, 1 / shrink, eval=True)["imgt_pred"]
        inner = between[0, :, padding[2] :, padding[0] :][:, :height, :width]
        return np.ascontiguousarray((255 * inner).byte().permute(1, 2, 0).cpu().numpy())


class FeatureExtractors:
    """Loads the recipe's `judges`. One that is off or fails to load is None, and `missing` says why."""

    def __init__(self, settings: Judges, device: str) -> None:
        self.missing: dict[str, str] = {}
        self._settings, self._device = settings, device
        self.dinov2: Dino | None = self._load("dinov2", Dino)
        self.dino: Dino | None = self._load("dino", Dino)
        self.inception: Inception | None = self._load("inception", Inception)
        self.amt: Amt | None = self._load("amt", Amt)

    def _load(self, name: str, kind: Callable[[str, str], Any]) -> Any:
        if not (source := getattr(self._settings, name)):
            self.missing[name] = f"judges.{name} is off"
            return None
        timeout = socket.getdefaulttimeout()
        socket.setdefaulttimeout(DOWNLOAD_TIMEOUT)
        try:
            return kind(source, self._device)
        except CANNOT_LOAD as error:
            self.missing[name] = f"judges.{name}, {source}, did not load: {str(error).strip().splitlines()[0]}"
            return None
        finally:
            socket.setdefaulttimeout(timeout)


@cache
def optional_dino(name: str | None) -> Dino | None:
    """DINOv2 for the checks, loaded once a process; None if it is off or does not load."""
    extractors = FeatureExtractors(Judges(dinov2=name, dino=None, inception=None, amt=None), "cpu")
    if name and not extractors.dinov2:
        log.warning("fidelity is not checked: %s", extractors.missing["dinov2"])
    return extractors.dinov2


def _load_weights(source: str) -> dict[str, Any]:
    """Reads a state dict. The two published pickles are read as tensors only; any other file must be safetensors."""
    if source in (Judges().inception, Judges().amt):
        with torch.serialization.safe_globals([(OrderedDict, "typing.OrderedDict")]):
            return torch.hub.load_state_dict_from_url(source, map_location="cpu", progress=False, weights_only=True)
    return load(read_file(locate(source), "safetensors file"))


def _as_tensor(frame: Frame) -> Tensor:
    """(H, W, 3) -> (1, 3, H, W) uint8."""
    return torch.tensor(frame).permute(2, 0, 1)[None]
