"""The requests and responses that cross the channel between the server and a model's process.

Each message is a tuple of a kind and its arguments. The server sends:

    execute, {key: RequestData}     cancel, key     check_ready     stop     answer, call number, answer, is last

The process sends:

    started, problem, has is_ready     reply, key, Reply, is last     idle, rescheduled keys     readiness, problem
    call, number, function, *arguments     cancel_call, number     drop_metric_family, handle
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opweave_server.workers.tensors import Packed


class RequestData(NamedTuple):
    id: str
    inputs: Packed
    outputs: Sequence[str]
    parameters: Mapping[str, Any]
    trace_headers: Mapping[str, str]
    cancelled: bool = False


class Reply(NamedTuple):
    """One response to a request. With neither outputs nor an error, it only says that no more will follow."""

    outputs: Packed | None = None
    parameters: Mapping[str, Any] = {}
    error: tuple[str, str] | None = None
    """The name of a gRPC status code, and a message."""
