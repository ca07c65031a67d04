"""Embeds each prompt once, into the cache, so that no renderer holds a text encoder."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from safetensors.torch import load, save
from torch import Tensor
from upath import UPath

from hoi_core.models.acceleration import onload, published_dtype
from hoi_core.models.loading import LOAD_LOCK, fetch_as
from hoi_core.models.text import Prompt, TextEncoder
from hoi_core.stages import WorkItem
from hoi_core.store import atomic_write, exists


def prompt_path(cache: UPath, prompt: Prompt) -> UPath:
    return cache / "prompts" / f"{prompt.key}.safetensors"


def load_prompt(cache: UPath, prompt: Prompt) -> Tensor:
    """(1, L, D) on the CPU."""
    return load(prompt_path(cache, prompt).read_bytes())["text"]


@dataclass(frozen=True)
class PromptItem(WorkItem):
    prompt: Prompt

    @property
    def name(self) -> str:
        return f"prompt {self.prompt.key}"


class PromptEmbedder:
    """Its encoders wait in host memory, so that a GPU shared with the DiTs holds one at a time, and briefly."""

    def __init__(self, cache: UPath, device: str) -> None:
        self._cache, self._device, self._lock = cache, torch.device(device), threading.Lock()
        self._encoders: dict[tuple[type[TextEncoder], str], TextEncoder] = {}

    def load(self, prompts: Iterable[Prompt]) -> None:
        """Loads these prompts' encoders now. Loading changes torch's default dtype for a while, in every thread."""
        for prompt in prompts:
            self._encoder_of(prompt)

    def embed(self, prompts: Iterable[Prompt]) -> None:
        for prompt in prompts:
            if not exists(path := prompt_path(self._cache, prompt)):
                with self._lock, onload((encoder := self._encoder_of(prompt)).model, self._device):
                    embedded = encoder([prompt.text]).cpu()
                torch.cuda.empty_cache()
                with atomic_write(path) as partial:
                    partial.write_bytes(save({"text": embedded}))

    def __call__(self, item: PromptItem) -> Iterator[PromptItem]:
        """As a catalog's stage it has the GPU before the DiTs do, so the encoders stay there."""
        self._encoder_of(item.prompt).model.to(self._device)
        self.embed([item.prompt])
        yield item

    def _encoder_of(self, prompt: Prompt) -> TextEncoder:
        if (key := (prompt.encoder, prompt.weights)) not in self._encoders:
            folder = fetch_as(prompt.base, prompt.weights, *prompt.encoder.parts)
            with LOAD_LOCK:
                self._encoders[key] = prompt.encoder(folder, published_dtype(self._device))
        return self._encoders[key]
