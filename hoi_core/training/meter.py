"""Averages of loss and speed between two log lines."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean


class Meter:
    def __init__(self, peak_flops: float) -> None:
        """`peak_flops` is that of all workers together, or 0 if it is unknown."""
        self._peak_flops = peak_flops
        self._reset()

    def add(self, loss: float, norm: float, tokens: int, flops: float) -> None:
        if math.isfinite(norm):
            self._losses.append(loss)
            self._norms.append(norm)
        self._tokens += tokens
        self._flops += flops

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._waited += time.monotonic() - began

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._began += time.monotonic() - began

    def read(self) -> dict[str, float]:
        seconds = time.monotonic() - self._began
        metrics = {"tokens_per_second": self._tokens / seconds, "data_wait_share": self._waited / seconds}
        if self._losses:
            metrics |= {"loss": fmean(self._losses), "gradient_norm": fmean(self._norms)}
        if self._peak_flops:
            metrics["mfu"] = self._flops / seconds / self._peak_flops
        self._reset()
        return metrics

    def _reset(self) -> None:
        self._began, self._waited, self._tokens, self._flops = time.monotonic(), 0.0, 0, 0.0
        self._losses: list[float] = []
        self._norms: list[float] = []
