"""Metrics on a network's features of each frame."""

import numpy as np
import torch

from hoi_core.arrays import Array


def subject_consistency(features: Array) -> float | None:
    """VBench's subject consistency of (F, D) features: each frame's cosine to the first and to the one before."""
    if len(features) < 2:
        return None
    unit = features / np.linalg.norm(features, axis=1, keepdims=True)
    to_first, to_previous = unit[1:] @ unit[0], (unit[1:] * unit[:-1]).sum(axis=1)
    return float((to_first.clip(0) + to_previous.clip(0)).mean() / 2)


def frechet_distance(generated: Array, real: Array) -> float | None:
    """The Fréchet distance, as in FID, between Gaussians fitted to two sets of features (N, D)."""
    from torchmetrics.image.fid import FrechetInceptionDistance

    if min(len(generated), len(real)) < 2:
        return None
    identity = torch.nn.Identity()
    identity.num_features = generated.shape[1]
    metric = FrechetInceptionDistance(identity)
    metric.update(torch.from_numpy(generated).double(), real=False)
    metric.update(torch.from_numpy(real).double(), real=True)
    return max(float(metric.compute()), 0)
