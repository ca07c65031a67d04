"""What the fork server of `ranks` imports once, so that no rank has to."""

import gc
from importlib import import_module

import torch

LAZY_IMPORTS = [
    "ranks",
    "diffusers.models.autoencoders",
    "diffusers.models.transformers",
    "diffusers.schedulers.scheduling_unipc_multistep",
    "torch._inductor.compile_fx",  # DeepSpeed's optimizers import it
]

gc.disable()
for name in LAZY_IMPORTS:
    import_module(name)
if not torch.cuda.device_count():  # DeepSpeed picks its device on import, and the trainer must be the one to choose
    import_module("deepspeed")
gc.freeze()  # a collection in a rank would copy all of these pages
gc.enable()
