"""Counts a DiT's FLOPs without weights, and knows what GPUs deliver."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from hoi_core.models.family import Bucket, Config, Family
from hoi_core.models.flow import Denoiser, flow_loss
from hoi_core.recipe import Cluster

# Dense bf16, from the makers' data sheets. The first name found in the device's name counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312}


def peak_flops(cluster: Cluster, device: torch.device) -> float:
    """One worker's peak FLOP/s; 0 if it is unknown."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return 1e12 * (cluster.peak_tflops or next((peak for gpu, peak in PEAK_TFLOPS.items() if gpu in name), 0))


def count_flops(family: Family, config: Config, bucket: Bucket, transformer: torch.nn.Module | None = None) -> float:
    """Counts one forward pass over one sample; given a trainable `transformer`, its backward pass too."""
    # On the meta device attention is counted; on fake CPU tensors it would be left out.
    model = (transformer or family.build_empty(config)).to("meta").float()
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(transformer is not None):
        batch = family.blank_batch(config, bucket, 1, "meta")
        loss = flow_loss(Denoiser(family, model, family.blank_prompts(config)), batch, [0])
        if transformer:
            loss.sum().backward()
    return float(counter.get_total_flops())
