"""The precision in which SAM and the detectors run."""

import torch


def native_autocast(device: torch.device) -> torch.autocast:
    """Autocasts to bfloat16 where it is native: that halves the time, while emulation multiplies it."""
    is_native = device.type == "cuda" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=is_native)
