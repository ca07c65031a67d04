"""The interface of what fills the hole. A renderer has one generator for key frames and one for the other frames."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

import torch

from hoi_core.arrays import Frame
from hoi_core.effects import Affects
from hoi_core.layout.geometry import BoxTrack
from hoi_core.layout.placement import Layout
from hoi_core.models.conditioning import Window
from hoi_core.models.family import Bucket
from hoi_core.recipe import Recipe

RendererKind: TypeAlias = Literal["dits", "vace", "draft", "source"]


@dataclass(frozen=True)
class SwapInputs:
    """One video with one product, tracked and laid out."""

    read: Callable[[range], Iterator[Frame]]  # the source's frames
    boxes: BoxTrack  # of the old object
    layout: Layout


class Generator:
    """Describes itself without loading anything, so that the driver can plan with it and send it to workers."""

    kind: ClassVar[RendererKind]  # stored with work and jobs
    label: ClassVar[str]  # how a result's metadata names a renderer that uses it
    pixels: ClassVar[Affects]  # the recipe fields that shape its output
    needs_hands: ClassVar[bool] = False
    edits: ClassVar[bool] = True

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.identity: str = self.kind  # with weights of the user's own, their hash
        self.file_digests: dict[str, str] = {}  # of other files that shape its output, by URL
        self.files: list[str] = []  # the user's own, which every worker must see
        self.pretrained: list[str] = []  # hub ids or folders


class FrameGenerator(Generator, ABC):
    """Draws each frame by itself, on a CPU, while its chunk is encoded. It gets no window tasks."""

    @abstractmethod
    def draw(self, source: Frame, index: int, inputs: SwapInputs) -> Frame:
        """The finished frame, at the source's size."""


class DiffusionGenerator(Generator, ABC):
    """Denoises the view of a window, or of a key frame, on a GPU."""

    @abstractmethod
    def load(self, device: torch.device) -> None:
        """Loads the weights. `condition` and `generate` need them."""

    @abstractmethod
    def condition(self, window: Window, first_frame: Frame | None, layout: Layout) -> Any:
        """Builds the model's inputs. `first_frame` (h, w, 3) is the finished frame that the window continues from."""

    @abstractmethod
    def generate(self, conds: Sequence[Any], seeds: Sequence[int]) -> Iterator[torch.Tensor]:
        """Denoises a batch of one shape. Yields each one's pixels (1, 3, F, h, w), with the view at the right."""

    @abstractmethod
    def tokens(self, bucket: Bucket) -> int: ...

    @abstractmethod
    def flops(self, bucket: Bucket) -> float:
        """Counts all denoising passes over one whole window."""
