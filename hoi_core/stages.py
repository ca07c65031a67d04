"""What the stages of `prepare`, `catalog` and `evaluate` share with the executor that runs them."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol, TypeAlias


class WorkItem(Protocol):
    """What a stage takes and hands on. Items that share a `name` are parts of one result, and are retried together."""

    @property
    def name(self) -> str: ...

    @property
    def weight(self) -> float:
        """Its share of a batch: light items travel together, to share the executor's overhead."""
        return 1

    def attempt_key(self) -> Hashable:
        """Tells parts of one name apart. Workers' deaths count against an item only while its key stays the same."""
        return None


# Lives as long as its worker, so models load once. It must be idempotent, since an item may come again.
StageWorker: TypeAlias = Callable[[Any], Iterable[Any]]


class Counters:
    """Numbers that all workers of a job share."""

    def __init__(self) -> None:
        self._totals: dict[Hashable, float] = {}

    def add(self, key: Hashable, amount: float) -> float:
        """Adds atomically, and returns the new total."""
        total = self._totals.pop(key, 0) + amount
        if total:
            self._totals[key] = total
        return total

    def get(self, key: Hashable) -> float:
        return self.add(key, 0)
