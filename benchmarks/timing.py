"""Times functions on a CPU or a GPU, and builds the Wan models that they run. It needs no Ray and no video library."""

import os
import platform
import resource
import sys
import time
from statistics import median
from typing import NamedTuple

import torch

from hoi_core.machine import best_device
from hoi_core.models.families import family_of
from hoi_jobs.resolve import open_recipe

DEVICE = torch.device(best_device())
# Departures from Wan-14B. All have its channels, its 512 text tokens and its 257 image tokens.
SIZES = {
    "14b": {},
    "1.3b": {"num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960},
    "narrow": {"num_attention_heads": 1, "attention_head_dim": 32, "num_layers": 2, "ffn_dim": 96},
}


class Timing(NamedTuple):
    seconds: list[float]
    peak: float  # GiB: on a GPU of this function, and on a CPU of the process so far

    @property
    def median(self) -> float:
        return median(self.seconds)

    def __str__(self) -> str:
        return f"{self.median:.2f} s ({min(self.seconds):.2f} to {max(self.seconds):.2f}), peak {self.peak:.1f} GiB"


def timed(functions, repeats):
    """In turns, so that a machine's moods meet all alike. Returns each one's timing, and what its warm-up gave."""
    results = {name: function() for name, function in functions.items()}
    seconds, peaks = {name: [] for name in functions}, {}
    for _ in range(repeats):
        for name, function in functions.items():
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
                torch.cuda.reset_peak_memory_stats()
            began = time.perf_counter()
            function()
            peaks[name] = _peak_when_done()
            seconds[name].append(time.perf_counter() - began)
    return {name: Timing(seconds[name], peaks[name]) for name in functions}, results


def _peak_when_done():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def device_name():
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{os.cpu_count()} cores, {platform.machine()}"
    return f"{name}, torch {torch.__version__}"


def wan(size, *settings, blocks=None):
    """Wan as in the recipe `wan14b` on this device, and the configuration of a DiT of that size."""
    precision = "bf16" if DEVICE.type == "cuda" else "fp32"
    recipe = open_recipe("wan14b", [f"cluster={{workers: 1, shard_size: null, precision: {precision}}}", *settings])
    family = family_of(recipe, "video")
    config = family.config() | SIZES[size] | ({"num_layers": blocks} if blocks else {})
    return family, config | {"added_kv_proj_dim": config["num_attention_heads"] * config["attention_head_dim"]}


def bucket_of(text):
    width, height = map(int, text.split("x"))
    return width, height
