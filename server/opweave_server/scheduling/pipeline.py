"""The way of a request through one model version: admit, decode, compute, encode, and count each step."""

import asyncio
from collections.abc import Mapping
from time import perf_counter

from opweave.graph.types import Array
from opweave_server.observe.stats import ModelStats
from opweave_server.protocol.errors import Cancelled, as_refusal
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Signature


class Pipeline:
    """A subclass says how a decoded request is computed. It ends each one with `succeed` or `fail`, exactly once."""

    def __init__(self, signature: Signature, stats: ModelStats) -> None:
        self.signature, self.stats = signature, stats
        self.in_flight = 0
        self._idle: asyncio.Event | None = None

    def submit(self, request: Request) -> None:
        self.in_flight += 1
        try:
            self.admit(request)
            request.decode(self.signature)
            request.decoded = perf_counter()
            self.start(request)
        except Exception as error:
            self.fail(request, error)

    def admit(self, request: Request) -> None:
        """Refuse a request before any time is spent on decoding it."""

    def start(self, request: Request) -> None:
        raise NotImplementedError

    def succeed(self, request: Request, answers: Mapping[str, Array], started: float, computed: float) -> None:
        try:
            if request.abandoned:
                raise Cancelled("the client has gone")
            reply = request.encode(self.signature, answers)
        except Exception as error:
            return self.fail(request, error)
        self.stats.record_success(request.rows, (request.arrived, request.decoded, started, computed, perf_counter()))
        request.send(reply)
        return self._release()

    def fail(self, request: Request, error: Exception) -> None:
        refusal = as_refusal(error)
        self.stats.record_failure(refusal.outcome, perf_counter() - request.arrived)
        request.refuse(refusal)
        self._release()

    async def drain(self) -> None:
        """Wait until no request is in flight."""
        while self.in_flight:
            self._idle = self._idle or asyncio.Event()
            await self._idle.wait()

    def _release(self) -> None:
        self.in_flight -= 1
        if self._idle and not self.in_flight:
            self._idle.set()
            self._idle = None
