"""The threads that compute. Some are onnxruntime's, so that a lone run can have their help and none is extra.

onnxruntime's threads spin for tens of milliseconds after each job, and slow down runs that go on side by side. So they
are held here as ordinary workers, and only handed back for the length of a lone run.
"""

import asyncio
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeAlias

from opweave.runtime.pool import SharedPool

Mailbox: TypeAlias = SimpleQueue[Callable[[], None] | None]
"""Stands for a thread, which calls what is put there. None makes it leave."""
# onnxruntime cuts each op into this many parts, whether or not the threads are there to take them.
MOST_FOR_ONE_RUN = 8
# A summons that finds a thread already held waits for it, so each thread that is away gets several.
_SUMMONSES_EACH = 3


class Threads:
    """Only the event loop calls it."""

    def __init__(self, budget: int, on_return: Callable[[], None]) -> None:
        """`on_return` is called when one of onnxruntime's threads has become idle."""
        self._on_return = on_return
        self.away = pooled = min(budget, MOST_FOR_ONE_RUN) - 1
        """How many of onnxruntime's threads are not held."""
        self._pool = SharedPool(pooled) if pooled else None
        self._unstarted = budget - pooled
        self._own: list[Mailbox] = []
        self._borrowed: list[Mailbox] = []
        self._pooled: set[Mailbox] = set()
        self._lending = False

    def take(self, past_budget: bool) -> Mailbox | None:
        """An idle thread. If there is none for now, `on_return` or `give_back` will bring one."""
        if self._own:
            return self._own.pop()
        if self._unstarted <= 0 and not past_budget:
            self.recall()
            return self._borrowed.pop() if self._borrowed else None
        self._unstarted -= 1
        mailbox = Mailbox()
        threading.Thread(target=_serve, args=[mailbox], name="opweave-compute", daemon=True).start()
        return mailbox

    def give_back(self, mailbox: Mailbox) -> None:
        if mailbox in self._pooled:
            self._borrowed.append(mailbox)
        elif self._unstarted < 0:
            self._unstarted += 1
            mailbox.put(None)
        else:
            self._own.append(mailbox)

    def lend(self) -> None:
        """Let onnxruntime have its idle threads, until `recall`."""
        self._lending = True
        self.away += len(self._borrowed)
        while self._borrowed:
            self._pooled.remove(mailbox := self._borrowed.pop())
            mailbox.put(None)

    def recall(self) -> None:
        self._lending = False
        if self._pool and self.away:
            loop = asyncio.get_running_loop()
            for _ in range(1 + _SUMMONSES_EACH * (self.away - 1) + _SUMMONSES_EACH * bool(self._pooled)):
                self._pool.call(lambda: self._report(loop))

    def _report(self, loop: asyncio.AbstractEventLoop) -> None:
        """This runs on one of onnxruntime's threads."""
        if not self._lending:
            mailbox = Mailbox()
            loop.call_soon_threadsafe(self._hold, mailbox)
            _serve(mailbox)

    def _hold(self, mailbox: Mailbox) -> None:
        if self._lending:
            return mailbox.put(None)
        self.away -= 1
        self._pooled.add(mailbox)
        self._borrowed.append(mailbox)
        return self._on_return()


def _serve(mailbox: Mailbox) -> None:
    while job := mailbox.get():
        job()
        # It holds a batch and its model, which must not outlive their requests.
        del job
