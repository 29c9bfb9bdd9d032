"""The child's end of its socket to the server."""

import itertools
import queue
import threading
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any


class Link:
    def __init__(self, descriptor: int) -> None:
        self.connection = Connection(descriptor)
        self.batches = queue.SimpleQueue[Any]()
        """What to execute, and None when it is time to stop."""
        self.cancelled: dict[int, bool] = {}
        self.dropped = queue.SimpleQueue[int]()
        """The requests that the model let go of without ending them. A finaliser cannot safely send by itself."""
        self._reading = False
        self._sending = threading.Lock()
        self._call_numbers = itertools.count()
        self._calls: dict[int, queue.SimpleQueue[Any]] = {}

    def send(self, *message: Any) -> None:
        with self._sending:
            self.connection.send(message)

    def read(self) -> None:
        """Sort the server's messages, until it says to stop or is gone."""
        self._reading = True
        threading.Thread(target=self._end_dropped, daemon=True).start()
        with suppress(EOFError, OSError):
            while (message := self.connection.recv())[0] != "stop":
                kind, first, *rest = message
                if kind == "execute":
                    self.cancelled.update((request[0], False) for request in first)
                    self.batches.put(first)
                elif kind == "cancel" and first in self.cancelled:
                    self.cancelled[first] = True
                elif kind == "answer":
                    (self._calls.pop(first) if rest[-1] else self._calls[first]).put(rest)
        self.batches.put(None)

    def _end_dropped(self) -> None:
        while True:
            key = self.dropped.get()
            del self.cancelled[key]
            self.send("reply", key, None, None, True)

    def call(self, *request: Any) -> Iterator[tuple[Any, Any]]:
        """Send a request to another model now. The result yields its answers or error, once for each reply."""
        if not self._reading:
            raise RuntimeError("a model can only call others once it is initialised")
        number = next(self._call_numbers)
        replies = self._calls[number] = queue.SimpleQueue()
        self.send("call", number, *request)

        def each() -> Iterator[tuple[Any, Any]]:
            last = False
            while not last:
                answers, error, last = replies.get()
                yield answers, error

        return each()
