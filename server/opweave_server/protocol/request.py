"""The one request type that every transport hands to the pipeline."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from time import perf_counter
from typing import Any

from opweave import Array
from opweave_server.protocol.errors import RequestError
from opweave_server.protocol.signature import RequestedOutput, Signature

MOST_HEADER_BYTES = 1 << 16


class Request:
    """One inference request. Each API subclasses it with its own encoding and its way to reach the client.

    The pipeline calls `decode`, then `encode` and `send`, or `refuse` at any point. `decode` and
    `encode` run in a thread if the request or its answer is large, and the rest always runs on the event loop.
    """

    streams = False
    """Whether it can take any number of replies, through `send_more`."""

    replies_in_binary = False
    """Whether numbers leave as raw bytes, even if the request does not ask for that."""
    deadline = math.inf
    """When its client stops waiting, by `perf_counter`, if the client has said so."""

    # Filled in by `decode`.
    id: str | None = None
    parameters: Mapping[str, Any] = {}
    inputs: dict[str, Array]
    wanted: Sequence[RequestedOutput]
    is_flat = False
    """Whether it gave a column as a flat list, and so gets columns back as such."""
    chosen: Signature | None = None
    """The signature that it names, in the APIs that can name one."""

    # Filled in by the pipeline.
    decoded: float
    taken = 0.0
    """When it last left a queue to be worked on."""
    held: int
    """The bytes that count for it against `--max-memory`."""
    rows = 1
    length = 0
    """Its size on the axis that a batch is padded along."""
    group: Hashable = None
    """Requests of one group may share a batch."""
    slot: int | None = None
    """The slot that holds its sequence's state, if it belongs to a sequence."""
    response_parameters: Mapping[str, bool | int | str] = {}
    """What a Python model attached to the response that is about to be encoded."""
    prepared = False
    """Whether its inputs are already the model's own tensors, although clients send that model frames."""
    abandoned: bool
    emitted = False
    on_abandon: Callable[["Request"], None] | None = None

    def __init__(self, size: int) -> None:
        self.size = size
        self.arrived = perf_counter()
        self.held, self.abandoned = 0, False

    @property
    def headers(self) -> Mapping[str, str]:
        """HTTP's headers or gRPC's metadata, under lower-case names. Only logs and traces ask."""
        return {}

    def bytes_to_parse(self) -> int:
        """How much of it `decode` must read value by value, where raw tensors are used as they lie."""
        return self.size

    def decode(self, signature: Signature) -> None:
        raise NotImplementedError

    def choose(self, signature: Signature, name: Any) -> Signature:
        """For `decode`: turn to the version's signature of this name."""
        self.chosen = signature.called(name)
        return self.chosen

    def encode(self, signature: Signature, answers: Mapping[str, Array]) -> Any:
        raise NotImplementedError

    def send_more(self, reply: Any) -> None:
        raise NotImplementedError

    def send(self, reply: Any) -> None:
        raise NotImplementedError

    def refuse(self, error: RequestError) -> None:
        raise NotImplementedError

    def first_size(self) -> int:
        """Its number of rows, for a model whose first axis counts samples."""
        return next((len(array) for array in self.inputs.values() if array.ndim), 1)

    def abandon(self) -> None:
        """The client has gone."""
        self.abandoned = True
        if self.on_abandon:
            self.on_abandon(self)
