"""The response cache, which all models share, and the stage that consults it for one model."""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from opweave_server.protocol.binary import write_binary
from opweave_server.protocol.request import Request
from opweave_server.scheduling.pipeline import Answers, Layer, Stage

_Response = tuple[Answers, Mapping[str, Any]]
"""The outputs, and the parameters that a Python model attached to them."""


class ResponseCache:
    """Answers of all models, of which the least recently used make room."""

    _BYTES_FOR_EACH_TENSOR = 300

    def __init__(self, capacity: int) -> None:
        self._room = self._capacity = capacity
        self._entries: OrderedDict[tuple[object, bytes], tuple[_Response, int]] = OrderedDict()

    def get(self, key: tuple[object, bytes]) -> _Response | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: tuple[object, bytes], answers: Answers, parameters: Mapping[str, Any]) -> None:
        sizes = (len(write_binary(a)) if a.dtype == object else a.nbytes for a in answers.values())
        size = sum(sizes) + self._BYTES_FOR_EACH_TENSOR * (len(answers) + 1)
        size += sum(len(name) + len(str(value)) for name, value in parameters.items())
        if key in self._entries or size > self._capacity:
            return
        # A view would keep its whole batch alive.
        self._entries[key] = ({name: array.copy() for name, array in answers.items()}, parameters), size
        self._room -= size
        while self._room < 0:
            self._room += self._entries.popitem(last=False)[1][1]


class Caching(Layer):
    def __init__(self, inner: Stage, cache: ResponseCache) -> None:
        super().__init__(inner)
        self._cache = cache
        # A reloaded model has another, so it never sees the answers of the one before.
        self._owner = object()
        self._misses: dict[Request, tuple[object, bytes]] = {}

    def start(self, request: Request) -> None:
        key = self._owner, _digest(request)
        cached, now = self._cache.get(key), perf_counter()
        self.pipeline.stats.record_cache_lookup(cached is not None, now - request.decoded)
        if cached is None:
            self._misses[request] = key
            return super().start(request)
        # As in Triton, a hit is a request but no inference.
        request.rows = 0
        answers, request.response_parameters = cached
        return self.outer.succeed(request, answers, now, now)

    def succeed(self, request: Request, answers: Answers | None, started: float, computed: float) -> None:
        self._cache.put(self._misses.pop(request), answers or {}, request.response_parameters)
        super().succeed(request, answers, started, computed)

    def fail(self, request: Request, error: Exception) -> None:
        del self._misses[request]
        super().fail(request, error)


def _digest(request: Request) -> bytes:
    inputs = sorted(request.inputs.items())
    outputs = sorted(wanted.tensor.name for wanted in request.wanted)
    # A Python model can read the client's own parameters.
    own = sorted(
        item for item in request.parameters.items() if item[0] not in ("binary_data_output", "priority", "timeout")
    )
    digest = hashlib.sha256(repr(([(name, array.shape) for name, array in inputs], outputs, own)).encode())
    for _, array in inputs:
        digest.update(write_binary(array))
    return digest.digest()
