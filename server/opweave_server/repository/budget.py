"""--memory-budget: idle models make room for others, the least recently used first."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import ExitStack, asynccontextmanager

from opweave import ModelError
from opweave_server.backends.version import Load, Version
from opweave_server.repository.entry import Entry

# How long a load waits for busy models to fall idle. After that it goes over the budget rather than fail.
_LONGEST_WAIT_SECONDS = 2
_RECHECK_SECONDS = 0.01
# A load may hang. After this long the next one begins beside it, although the two may then pass the budget.
_LONGEST_TURN_SECONDS = 30


class Budget:
    """Keeps the memory of the loaded models under a limit."""

    def __init__(
        self, limit: int, entries: Mapping[str, Entry], retiring: Collection[Version], evict: Callable[[Entry], None]
    ) -> None:
        self._limit, self._entries, self._retiring, self._evict = limit, entries, retiring, evict
        # Models load one at a time, because a model's memory is only known once it has loaded.
        self._turn = asyncio.Lock()

    async def admit(self, load: Load, on_disk: int) -> Version:
        """Load a version, once there is room for it."""
        if on_disk > self._limit:
            raise ModelError(f"its files take {on_disk} bytes, and --memory-budget is {self._limit}")
        async with self._in_turn():
            await self._make_room(on_disk)
            version = await load()
            # Weights that are mapped from their file only become resident once requests touch them.
            version.memory = max(on_disk, version.memory)
            self._evict_for(version.memory)
            return version

    @asynccontextmanager
    async def _in_turn(self) -> AsyncIterator[None]:
        await self._turn.acquire()
        with ExitStack() as turn:
            turn.callback(self._turn.release)
            turn.callback(asyncio.get_running_loop().call_later(_LONGEST_TURN_SECONDS, turn.close).cancel)
            yield

    async def _make_room(self, needed: int) -> None:
        for _ in range(round(_LONGEST_WAIT_SECONDS / _RECHECK_SECONDS)):
            if self._evict_for(needed) + sum(version.memory for version in self._retiring) + needed <= self._limit:
                return
            await asyncio.sleep(_RECHECK_SECONDS)

    def _evict_for(self, needed: int) -> int:
        """Evict idle models to make room, and return the memory of the models that still serve."""
        sizes = {entry: sum(v.memory for v in entry.serving.values()) for entry in self._entries.values()}
        used = sum(sizes.values())
        idle = [entry for entry, size in sizes.items() if size and entry.is_idle]
        for entry in sorted(idle, key=lambda entry: max(v.pipeline.last_used for v in entry.serving.values())):
            if used + needed <= self._limit:
                break
            self._evict(entry)
            used -= sizes[entry]
        return used
