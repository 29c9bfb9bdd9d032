"""The response cache, which all models share, and the stage that consults it for one model."""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from time import perf_counter
from typing import Any

from opweave_server.protocol.binary import write_binary
from opweave_server.protocol.errors import Cancelled
from opweave_server.protocol.request import Request
from opweave_server.scheduling.offloading import SMALL_ELEMENTS, Offloader
from opweave_server.scheduling.pipeline import Answers, Layer, Stage
from opweave_server.workers.pool import Workers

_Response = tuple[Answers, Mapping[str, Any]]
"""The outputs, and the parameters that a Python model attached to them."""
_Entry = tuple[_Response, int]
_MOST_BYTES_INLINE = 1 << 22


class ResponseCache:
    """Holds the answers of all models up to a number of bytes, and evicts the least recently used."""

    _BYTES_FOR_EACH_TENSOR = 300

    def __init__(self, capacity: int) -> None:
        self._room = self._capacity = capacity
        self._entries: OrderedDict[tuple[object, bytes], _Entry] = OrderedDict()

    def get(self, key: tuple[object, bytes]) -> _Response | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def entry_for(self, answers: Answers, parameters: Mapping[str, Any]) -> _Entry | None:
        """None if it would never fit. Any thread may call this."""
        sizes = (len(write_binary(a)) if a.dtype == object else a.nbytes for a in answers.values())
        size = sum(sizes) + self._BYTES_FOR_EACH_TENSOR * (len(answers) + 1)
        size += sum(len(name) + len(str(value)) for name, value in parameters.items())
        if size > self._capacity:
            return None
        # The arrays are copied, because a view would keep its whole batch alive.
        return ({name: array.copy() for name, array in answers.items()}, parameters), size

    def put(self, key: tuple[object, bytes], entry: _Entry) -> None:
        if key in self._entries:
            return
        self._entries[key] = entry
        self._room -= entry[1]
        while self._room < 0:
            self._room += self._entries.popitem(last=False)[1][1]


class Caching(Layer):
    """Answers a repeated request from the response cache, and stores the answers to new ones."""

    def __init__(self, inner: Stage, cache: ResponseCache, workers: Workers) -> None:
        super().__init__(inner)
        self._cache, self._offloader = cache, Offloader(workers, keeps_order=False)
        # Each load gets its own cache key, so a reloaded model never serves stale answers.
        self._owner = object()
        self._misses: dict[Request, tuple[object, bytes]] = {}

    def start(self, request: Request) -> None:
        if _is_large(request.inputs):
            self.depth += 1
            return self._offloader.run(request, partial(_digest, request), partial(self._after_digest, request))
        return self._look_up(request, _digest(request))

    def _after_digest(self, request: Request, digest: bytes | Exception) -> None:
        self.depth -= 1
        if isinstance(digest, Exception):
            return self.outer.fail(request, digest)
        if request.abandoned:
            return self.outer.fail(request, Cancelled("the client has gone"))
        return self._look_up(request, digest)

    def _look_up(self, request: Request, digest: bytes) -> None:
        key = self._owner, digest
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
        def keep(entry: _Entry | Exception | None) -> None:
            key = self._misses.pop(request)
            if isinstance(entry, tuple):
                self._cache.put(key, entry)
            self.outer.succeed(request, answers, started, computed)

        make_entry = partial(self._cache.entry_for, answers or {}, request.response_parameters)
        return self._offloader.run(request, make_entry, keep) if _is_large(answers or {}) else keep(make_entry())

    def fail(self, request: Request, error: Exception) -> None:
        del self._misses[request]
        super().fail(request, error)


def _is_large(tensors: Answers) -> bool:
    strings = [array for array in tensors.values() if array.dtype.hasobject]
    if sum([array.size for array in strings]) > SMALL_ELEMENTS:
        return True
    lengths = sum([sum(map(len, array.flat)) for array in strings])
    return lengths + sum([array.nbytes for array in tensors.values()]) > _MOST_BYTES_INLINE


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
