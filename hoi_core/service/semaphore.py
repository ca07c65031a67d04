"""Limits the calls to a pool of workers. Previews go first, and the rest in order of arrival."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class PrioritySemaphore:
    def __init__(self, slots: int, kept_for_previews: int = 0) -> None:
        self.most_slots, self._slots, self._kept, self._busy = slots, slots, kept_for_previews, 0
        self._queues: dict[bool, deque[asyncio.Future[None]]] = {True: deque(), False: deque()}

    @property
    def waiting(self) -> int:
        return sum(not turn.done() for queue in self._queues.values() for turn in queue)

    def resize(self, slots: int) -> None:
        """Sets the slots to those of the workers that are up. A call that queued in Serve could not be overtaken."""
        self._slots = slots
        self._admit()

    @asynccontextmanager
    async def slot(self, is_preview: bool) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._queues[is_preview].append(turn)
        self._admit()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._busy -= 1
                self._admit()

    def _admit(self) -> None:
        for is_preview, queue in self._queues.items():
            while queue and self._busy < self._slots - (0 if is_preview else self._kept):
                if not (turn := queue.popleft()).cancelled():
                    self._busy += 1
                    turn.set_result(None)
