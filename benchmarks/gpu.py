"""All that needs a GPU, on random weights, sized for ten minutes of one H100. It exits with 1 if a check fails.

python benchmarks/gpu.py [CHECK ...]

It runs from a checkout with nothing of ours installed, and needs no Ray, MLflow, video library or download:
only torch, diffusers, transformers, accelerate, scipy, pydantic, einops, ruamel.yaml and universal-pathlib.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("", "jobs")]

import torch

from hoi_core.models.acceleration import onload
from hoi_core.models.flow import sample
from sampler import VIEW, compare, our_denoiser, random_condition, random_wan
from timing import DEVICE, wan
from training_step import BLOCKS_THAT_FIT, measure


def sampler():
    whole, view, difference = compare("14b", steps=2, guidance=5, repeats=2)
    return {
        "equal to bf16's rounding": difference < 0.05,
        "1.4 times stock": whole >= 1.4,
        "7 times on the view": view >= 7,
    }


def training():
    settings = ["cluster.compile=true", "cluster.activation_checkpointing=selective"]
    return {"35% MFU": (measure("14b", BLOCKS_THAT_FIT, settings=settings) or 0) >= 0.35}


def fp8():
    if not find_spec("torchao"):
        print("not run: fp8, which needs torchao")
        return {}
    whole, _, difference = compare("1.3b", steps=2, guidance=1, repeats=2, settings=["video.sampling.fp8=true"])
    return {"near stock's output": difference < 0.2, "faster than stock": whole > 1}


def offload():
    family, config = wan("1.3b", "video.sampling.steps=2", "rendering.compile=false", blocks=4)
    prompts = {"text": family.blank_prompts(config)["text"].to(DEVICE)}
    denoiser = our_denoiser(random_wan(family, config, torch.bfloat16), family, config, prompts)
    given = random_condition(family, config, VIEW)
    expected, loaded = sample(denoiser, given, [0]), torch.cuda.memory_allocated()
    denoiser.transformer.to("cpu")
    with onload(denoiser.transformer, DEVICE):
        found = sample(denoiser, given, [0])
    return {
        "the same output": torch.equal(found, expected),
        "frees the GPU": torch.cuda.memory_allocated() < loaded / 2,
    }


CHECKS = {check.__name__: check for check in (sampler, training, fp8, offload)}

if __name__ == "__main__":
    names = sys.argv[1:] or list(CHECKS)
    if DEVICE.type != "cuda" or not set(names) <= set(CHECKS):
        sys.exit(f"this needs a GPU, and takes the names {', '.join(CHECKS)}")
    if len(names) > 1:  # each in its own process, so that it finds the memory empty and a crash ends only itself
        sys.exit(any([subprocess.run([sys.executable, __file__, name]).returncode for name in names]))  # noqa: C419
    verdicts = CHECKS[names[0]]()
    print(*(f"{'ok' if met else 'FAILED'}: {names[0]}: {claim}" for claim, met in verdicts.items()), sep="\n")
    sys.exit(not all(verdicts.values()))
