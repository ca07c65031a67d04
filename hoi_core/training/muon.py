"""Muon for the blocks' matrices of a small DiT, on top of either engine.

Each matrix moves along its momentum with the singular values made equal. The momentum is Adam's own first moment, so
a checkpoint holds nothing more.
"""

import math
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from hoi_core.recipe import Training
from hoi_core.training.engine import Engine, whole_shapes

# These see only the timestep or one constant token of text, so their gradients have next to no rank.
LEFT_TO_ADAM = ("norm", "context", "add_", "attn2")


class Muon:
    def __init__(self, engine: Engine, training: Training) -> None:
        self._engine, self._training = engine, training
        self._weights, self._moments = engine.weights(), engine.moments()
        self._by_shape: dict[torch.Size, list[str]] = defaultdict(list)
        for name, shape in whole_shapes(engine.transformer).items():
            is_hidden = len(shape) == 2 and "blocks." in name and not any(part in name for part in LEFT_TO_ADAM)
            if is_hidden and f"exp_avg/{name}" in self._moments:
                self._by_shape[shape].append(name)

    def step(self, learning_rate: float, updates: int) -> float:
        """Takes the engine's step, and replaces Adam's change to these matrices. `updates` steps came before it."""
        before = {name: self._weights[name].values.clone() for names in self._by_shape.values() for name in names}
        if not math.isfinite(norm := self._engine.step(learning_rate)):
            return norm
        rate = learning_rate * (self._training.muon or 0)
        for shape, names in self._by_shape.items():
            size = 0.2 * math.sqrt(max(shape))  # as large as Adam's steps usually are
            for name, direction in zip(names, _orthogonalize(self._momenta(shape, names)).flatten(1), strict=True):
                start, values = self._weights[name].start, self._weights[name].values
                decayed = before[name].mul_(1 - rate * self._training.weight_decay)
                values.copy_(decayed.sub_(direction[start:][: len(values)], alpha=rate * size))
        self._engine.loaded(updates + 1)
        return norm

    def _momenta(self, shape: torch.Size, names: list[str]) -> Tensor:
        """All-gathers the momenta, (N, rows, columns). Replicas add up to a multiple, which does not matter."""
        parts = [self._moments[f"exp_avg/{name}"] for name in names]
        whole = parts[0].values.new_zeros(len(names), shape.numel())
        for row, part in zip(whole, parts, strict=True):
            row[part.start :][: len(part.values)] = part.values
        dist.all_reduce(whole)
        return whole.view(len(names), *shape)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps bring all singular values near 1. The coefficients are those of `torch.optim.Muon`."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = torch.nn.functional.normalize(matrices.mT if is_tall else matrices, dim=(1, 2), eps=1e-20)  # type: ignore[arg-type]
    for _ in range(5):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
    return wide.mT if is_tall else wide
