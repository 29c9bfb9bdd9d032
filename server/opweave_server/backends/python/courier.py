"""Carries the messages of one Python model's process, in order, and packs or unpacks many strings in a thread."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opweave_server.observe.logs import log
from opweave_server.scheduling.offloading import Offloader
from opweave_server.scheduling.pipeline import Answers
from opweave_server.workers.channel import Message
from opweave_server.workers.pool import Workers
from opweave_server.workers.supervisor import Process
from opweave_server.workers.tensors import Packed, has_many_strings, is_slow_to_unpack, pack, unpack


class Courier:
    """Only the event loop calls it."""

    def __init__(self, process: Process, workers: Workers) -> None:
        self._process = process
        self._outgoing, self._incoming = Offloader(workers, keeps_order=True), Offloader(workers, keeps_order=True)

    def send(self, *message: Any) -> None:
        self._outgoing.in_turn(partial(self._process.send, *message))

    def send_tensors(self, tensors: Sequence[Answers], message_of: Callable[[list[Packed]], Message]) -> None:
        is_slow = any(has_many_strings(array) for each in tensors for array in each.values())
        self._convert(
            self._outgoing,
            is_slow,
            lambda: message_of(list(map(pack, tensors))),
            lambda message: self._process.send(*message),
        )

    def deliver(self, action: Callable[[], None]) -> None:
        """Act on a message from the process, or on its end."""
        self._incoming.in_turn(action)

    def deliver_tensors(self, packed: Packed, action: Callable[[Answers], None]) -> None:
        self._convert(self._incoming, is_slow_to_unpack(packed), partial(unpack, packed), action)

    def _convert(self, lane: Offloader, is_slow: bool, work: Callable[[], Any], done: Callable[[Any], None]) -> None:
        if is_slow:
            lane.run(object(), work, partial(self._after_thread, done))
        else:
            lane.in_turn(partial(done, work()))

    def _after_thread(self, done: Callable[[Any], None], outcome: Any) -> None:
        if isinstance(outcome, Exception):
            # One side would wait for this message for ever. A death is something that both recover from.
            log.error("a message of worker %d is lost: %r", self._process.pid, outcome)
            self._process.kill()
        else:
            done(outcome)
