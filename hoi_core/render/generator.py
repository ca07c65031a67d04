"""The interface of what fills the hole. A renderer has one generator for key frames and one for the other frames."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

import torch
from PIL import Image

from hoi_core.arrays import Frame
from hoi_core.effects import Affects
from hoi_core.layout.geometry import BoxTrack
from hoi_core.layout.hole import Holes
from hoi_core.layout.placement import Layout
from hoi_core.layout.view import View
from hoi_core.models.conditioning import Window
from hoi_core.models.family import Bucket
from hoi_core.models.loading import ModelRef
from hoi_core.models.text import Prompt
from hoi_core.recipe import Recipe
from hoi_core.render.tasks import WindowTask

RendererKind: TypeAlias = Literal["dits", "pretrained", "vace", "draft", "source"]


@dataclass(frozen=True)
class SwapInputs:
    """One video with one product, tracked and laid out."""

    read: Callable[[range], Iterator[Frame]]  # the source's frames
    boxes: BoxTrack  # of the old object
    layout: Layout
    description: str | None = None  # of the product
    embedded: Callable[[Prompt], torch.Tensor] | None = None  # (1, L, D) for each of the renderer's `prompts`
    keyframe: Callable[[], Frame] | None = None  # the first appearance's first frame, if the user gives it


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
        self.downloads: list[ModelRef] = []  # published weights, from the hub or a folder

    def prompts(self, description: str | None) -> list[Prompt]:
        """What must be embedded for a product before it is rendered."""
        return []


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

    def view(self, usual: View, holes: Holes, index: int) -> View:
        """The view in which it makes a key frame. `usual` is the first window's."""
        return usual

    def scene(self, source: Frame, index: int, inputs: SwapInputs) -> Frame:
        """The frame that its window is cropped from. Outside the hole it equals the source."""
        return source

    def pictures(self, cond: Any) -> list[Image.Image]:
        """What the model is given, for people to look at; nothing if that is latents."""
        return []

    @abstractmethod
    def condition(self, window: Window, first_frame: Frame | None, inputs: SwapInputs, task: WindowTask) -> Any:
        """Builds the model's inputs. `first_frame` (h, w, 3) is the finished frame that the window continues from."""

    @abstractmethod
    def generate(self, conds: Sequence[Any], seeds: Sequence[int]) -> Iterator[torch.Tensor]:
        """Denoises a batch of one shape. Yields each one's pixels (1, 3, F, h, w), with the view at the right."""

    @abstractmethod
    def tokens(self, bucket: Bucket) -> int: ...

    @abstractmethod
    def flops(self, bucket: Bucket) -> float:
        """Counts all denoising passes over one whole window."""
