"""Prompts, and the interface of the text encoders that embed them."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from hoi_core.recipe import Base
from hoi_core.store import fingerprint

PRODUCT = "{product}"  # where a prompt takes the product's description
UNDESCRIBED = "the product of the reference picture"
LONGEST_DESCRIPTION = 400  # characters, so that the rest of a prompt stays within the encoders' 512 tokens


class TextEncoder(ABC):
    parts: ClassVar[tuple[str, ...]] = ("tokenizer", "text_encoder")
    model: Any

    @abstractmethod
    def __init__(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        """Loads it on the CPU from a checkpoint's `parts`."""

    @abstractmethod
    def __call__(self, texts: Sequence[str]) -> Tensor:
        """(len(texts), L, D) as the checkpoint's own pipeline embeds them, on whichever device `model` is."""


@dataclass(frozen=True)
class Prompt:
    """A text, and whose encoder embeds it."""

    text: str
    encoder: type[TextEncoder]
    base: Base
    weights: str  # the checkpoint's `weights_identity`

    @property
    def key(self) -> str:
        return fingerprint(self.text, self.encoder.__name__, self.weights)


def described(template: str, description: str | None) -> str:
    """The prompt with the product's description in its place."""
    words = textwrap.shorten(description or "", LONGEST_DESCRIPTION, placeholder="").rstrip(". ")
    return template.replace(PRODUCT, words or UNDESCRIBED)
