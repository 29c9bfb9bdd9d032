"""The model process's end of its channel to the server. `messages.py` lists what crosses it."""

import itertools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from opweave_server.workers.channel import Channel, Message
from opweave_server.workers.python_host.errors import TritonModelException
from opweave_server.workers.python_host.messages import Reply

_NO_SERVER = "this process has no connection to the server"


class Link:
    """Sends messages from any thread, and matches the server's answers to the calls that wait for them."""

    def __init__(self) -> None:
        self.is_serving = False
        """True from the end of `initialize` to the start of `finalize`."""
        self._connection: Channel | None = None
        self._lock = threading.RLock()
        self._outbox = deque[Message]()
        self._is_writing = False
        self._call_numbers = itertools.count()
        self._calls: dict[int, Callable[[Any, bool], None]] = {}

    def connect(self, channel: Channel) -> Message:
        """Returns the server's first message."""
        # A process that the model forks must not write into the middle of our messages.
        os.register_at_fork(after_in_child=self._disconnect)
        self._connection = channel
        return channel.receive()

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.socket.close()

    def send(self, *message: Any) -> None:
        """Safe in a finaliser, which the garbage collector may run in the middle of this very method."""
        if not (connection := self._connection):
            return
        with self._lock:
            self._outbox.append(message)
            while self._outbox and not self._is_writing:
                self._is_writing = True
                try:
                    while self._outbox:
                        # If the server has gone, `messages` notices.
                        with suppress(OSError):
                            connection.send(self._outbox.popleft())
                finally:
                    self._is_writing = False

    def messages(self) -> Iterator[tuple[Any, ...]]:
        """What the server sends, other than answers to calls, until it has gone."""
        with suppress(EOFError, OSError):
            while self._connection:
                message = self._connection.receive()
                if message[0] == "answer":
                    _, number, answer, last = message
                    (self._calls.pop(number) if last else self._calls[number])(answer, last)
                else:
                    yield message
        with self._lock:
            self._disconnect()
        while self._calls:
            self._calls.popitem()[1](Reply(error=("UNAVAILABLE", _NO_SERVER)), True)

    def call(self, on_answer: Callable[[Any, bool], None], function: str, *arguments: Any) -> int:
        """Start a call and return its number. `on_answer` gets each answer, and whether it is the last."""
        if not self._connection:
            raise TritonModelException(_NO_SERVER)
        number = next(self._call_numbers)
        self._calls[number] = on_answer
        self.send("call", number, function, *arguments)
        return number

    def ask(self, function: str, *arguments: Any) -> Any:
        """Make a call that has one answer, and wait for it."""
        answers = queue.SimpleQueue[Any]()
        self.call(lambda answer, _: answers.put(answer), function, *arguments)
        answer = answers.get()
        if isinstance(answer, Reply) and answer.error:
            raise TritonModelException(answer.error[1])
        return answer


link = Link()
