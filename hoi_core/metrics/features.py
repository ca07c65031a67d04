"""Metrics on a network's features of each frame."""

import numpy as np
import torch

from hoi_core.arrays import Array


def subject_consistency(features: Array) -> float | None:
    """VBench's, for (F, D): each frame's likeness to the first and to the one before."""
    if len(features) < 2:
        return None
    unit = features / np.linalg.norm(features, axis=1, keepdims=True)
    to_first, to_previous = unit[1:] @ unit[0], (unit[1:] * unit[:-1]).sum(axis=1)
    return float((to_first.clip(0) + to_previous.clip(0)).mean() / 2)


def frechet_distance(made: Array, true: Array) -> float | None:
    """Between Gaussians fitted to two sets of features (N, D)."""
    from torchmetrics.image.fid import FrechetInceptionDistance

    if min(len(made), len(true)) < 2:
        return None
    as_they_are = torch.nn.Identity()
    as_they_are.num_features = made.shape[1]
    metric = FrechetInceptionDistance(as_they_are)
    metric.update(torch.from_numpy(made).double(), real=False)
    metric.update(torch.from_numpy(true).double(), real=True)
    return max(float(metric.compute()), 0)
