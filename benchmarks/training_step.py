"""One training step of Wan under FSDP2 on one device, with random weights: its time, memory and MFU.

python benchmarks/training_step.py [--size narrow|1.3b|14b] [--blocks N] [--bucket WxH] [--set A.B=C]
"""

import argparse
import os

import torch
import torch.distributed as dist

from hoi_core.machine import ON_LOOPBACK
from hoi_core.models.acceleration import compute_dtype
from hoi_core.models.flops import peak_flops
from hoi_core.models.flow import Denoiser, flow_loss
from hoi_core.training.engine import build_trainable, step_flops
from hoi_core.training.fsdp2 import Fsdp2Engine
from timing import DEVICE, SIZES, bucket_of, device_name, timed, wan

# On a device of 80 GB: 16 bytes for each of a block's 0.4 billion parameters, and 20 GB to recompute one at 480p.
BLOCKS_THAT_FIT = 7


def measure(size, blocks=None, bucket=(832, 480), repeats=3, settings=()):
    """Returns the MFU, or None where the device's peak is not known."""
    family, config = wan(size, "video.training.batch=1", *settings, blocks=blocks)
    os.environ.update(ON_LOOPBACK)
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        transformer = build_trainable(family, config)
        if family.recipe.cluster.compile:
            transformer.compile_repeated_blocks()
        engine = Fsdp2Engine(transformer, family.recipe.video.training, family.recipe.cluster, DEVICE)
        for part in engine.weights().values():
            part.values.normal_(0, 0.01)
        prompts = {"text": torch.randn_like(family.blank_prompts(config)["text"], device=DEVICE)}
        denoiser = Denoiser(family, transformer, prompts, compute_dtype(family.recipe.cluster))
        shapes = family.sample_shapes(config, bucket)
        batch = {name: torch.rand(1, *shape, device=DEVICE) for name, shape in shapes.items()}

        def step():
            engine.backward(flow_loss(denoiser, batch, [0]).sum())
            if not engine.step(1e-6) < float("inf"):
                raise FloatingPointError("the gradients are not finite")

        timing = timed({"step": step}, repeats)[0]["step"]
    finally:
        dist.destroy_process_group()
    rate, peak = step_flops(family, config, bucket) / timing.median, peak_flops(family.recipe.cluster, DEVICE)
    print(f"{size} Wan, {config['num_layers']} blocks, {bucket[0]}x{bucket[1]}, {' '.join(settings)}; {device_name()}")
    print(f"  {timing}; {rate / 1e12:.3g} TFLOP/s" + (f", MFU {rate / peak:.0%}" if peak else ""))
    return rate / peak if peak else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="14b" if DEVICE.type == "cuda" else "narrow")
    parser.add_argument("--blocks", type=int, default=BLOCKS_THAT_FIT if DEVICE.type == "cuda" else None)
    parser.add_argument("--bucket", type=bucket_of, default=(832, 480), metavar="WxH")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--set", dest="settings", action="append", default=[], metavar="A.B=C")
    measure(**vars(parser.parse_args()))
