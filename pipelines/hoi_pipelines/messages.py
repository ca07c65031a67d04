"""Carries a catalog's messages through its stages on Ray Data."""

import json
import math
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_list, _internal_kv_put

from hoi_core.catalog.stages import Message
from hoi_core.errors import FormatError, InputError, ModelError, is_systemic, reason_of
from hoi_pipelines.cluster.pools import Pool
from hoi_pipelines.streaming import CRASHED, counted_try, flow

Kind = TypeVar("Kind", bound=Message)
LONGEST_PAUSE = 900  # seconds


def exchange(messages: list[Kind], stages: Sequence[tuple[Callable[[], Any], Pool]], run: str) -> Iterator[Kind]:
    """The messages that have an ending, in any order. A dead actor's are missing."""
    kind = type(messages[0])
    actors = [(partial(_Actor, stage, kind, run), pool) for stage, pool in stages]
    for text in flow([_packed(message) for message in messages], actors):
        if (message := kind.model_validate(json.loads(text))).ending == "fatal":
            raise InputError(message.reason)
        yield message


def _packed(message: Message) -> str:
    return json.dumps(message.model_dump(), default=str)  # pydantic's own JSON refuses names that are not UTF-8


class _Actor:
    def __init__(self, stage: Callable[[], Any], kind: type[Message], run: str) -> None:
        self.stage, self.kind, self.run, self.troubles = stage(), kind, run, 0

    def __call__(self, text: str) -> list[str]:
        message = self.kind.model_validate(json.loads(text))
        if message.ending:
            return [text]
        if self.troubles:  # a broken GPU fails at once, so it would take most of the queue
            time.sleep(min(2**self.troubles, LONGEST_PAUSE))
        ending, reason = "failed", CRASHED
        try:
            # Deaths count only while nothing is stored between them: a long shot may outlive many spot nodes.
            with counted_try(self.run, type(self.stage).__name__, text, message.files_stored()) as may_try:
                if may_try:
                    results, self.troubles = self.stage(message), 0
                    return [_packed(result) for result in results]
        except Exception as error:
            is_fatal = isinstance(error, ModelError | FormatError)
            ending, reason = "fatal" if is_fatal else "again" if is_systemic(error) else "failed", reason_of(error)
            self.troubles += ending == "again"
        return [_packed(message.model_copy(update={"ending": ending, "reason": reason}))]


class RayCommons:
    """Claims last for a round, and spending for the run. Both live in Ray's key-value store."""

    def __init__(self, run: str, round_: int, gpu_hours: float | None) -> None:
        self._run, self._round, self._cap = run, round_, math.inf if gpu_hours is None else 3600 * gpu_hours
        self._account, self._spent = "", 0.0

    def claim(self, name: str) -> bool:
        existed = _internal_kv_put(f"{self._run}/{self._round}/{name}", "claimed", overwrite=False)
        return not existed

    def spend(self, seconds: float) -> None:
        self._account, self._spent = self._account or uuid.uuid4().hex, self._spent + seconds  # one for each worker
        _internal_kv_put(f"{self._run}/spent/{self._account}", str(self._spent))

    def spent(self) -> float:
        return sum(float(_internal_kv_get(account)) for account in _internal_kv_list(f"{self._run}/spent/"))

    def seconds_left(self) -> float:
        return self._cap - self.spent() if self._cap < math.inf else math.inf
