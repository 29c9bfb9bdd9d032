"""Requests: those that `execute` gets, and those that a model sends to other models (Triton's "BLS")."""

import asyncio
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opweave_server.workers.python_host.errors import TritonModelException
from opweave_server.workers.python_host.link import link
from opweave_server.workers.python_host.messages import RequestData
from opweave_server.workers.python_host.responses import (
    InferenceResponse,
    InferenceResponseSender,
    ResponseIterator,
    checked_parameters,
)
from opweave_server.workers.python_host.tensors import PreferredMemory, Tensor, checked_tensors, to_packed, to_tensors

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2
_FLAGS = {
    "sequence_start": TRITONSERVER_REQUEST_FLAG_SEQUENCE_START,
    "sequence_end": TRITONSERVER_REQUEST_FLAG_SEQUENCE_END,
}
# The parameters that the protocol itself uses. Triton hides them from the model.
_RESERVED = {*_FLAGS, "sequence_id", "timeout", "priority", "binary_data_output", "triton_enable_empty_final_response"}


@dataclass
class InferenceTrace:
    """The W3C trace context that came with a request."""

    headers: Mapping[str, str] = field(default_factory=dict)

    def get_context(self) -> str | None:
        return json.dumps(self.headers) if self.headers else None


class InferenceRequest:
    """A request from the server, or one that the model builds to `exec` on another model."""

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Sequence[Tensor] | None = None,
        requested_output_names: Collection[str] | None = None,
        model_name: str | None = None,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Mapping[str, Any] | str | None = None,
    ) -> None:
        if inputs is None or requested_output_names is None or model_name is None:
            raise TypeError("an InferenceRequest needs inputs, requested_output_names and model_name")
        if not isinstance(correlation_id, int | str):
            raise TritonModelException(f"a correlation id is an int or a str, not {type(correlation_id).__name__}")
        if "" in requested_output_names:
            raise TritonModelException("the name of a requested output is empty")
        self._model = str(model_name), "" if int(model_version) < 0 else str(int(model_version))
        self._id, self._correlation_id = str(request_id), correlation_id
        self._inputs, self._outputs = checked_tensors(inputs), list(dict.fromkeys(map(str, requested_output_names)))
        self._flags, self._timeout, self._trace = flags, int(timeout), trace or InferenceTrace()
        given = json.loads(parameters or "{}") if isinstance(parameters, str) else parameters
        self._parameters = checked_parameters(given, (bool, int, float, str))
        self._sender: InferenceResponseSender | None = None
        self.release_flags = TRITONSERVER_REQUEST_RELEASE_ALL

    @classmethod
    def received(cls, model_name: str, data: RequestData, sender: InferenceResponseSender) -> "InferenceRequest":
        inputs = to_tensors(data.inputs)
        request = cls(data.id, 0, inputs, data.outputs, model_name, trace=InferenceTrace(data.trace_headers))
        given = data.parameters
        request._correlation_id, request._timeout = given.get("sequence_id", 0), given.get("timeout", 0)
        request._flags = sum(flag for name, flag in _FLAGS.items() if given.get(name))
        request._parameters = {name: value for name, value in given.items() if name not in _RESERVED}
        request._sender = sender
        return request

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def set_release_flags(self, flags: int) -> None:
        self.release_flags = flags

    def timeout(self) -> int:
        return self._timeout

    def parameters(self) -> str:
        return json.dumps(self._parameters)

    def trace(self) -> InferenceTrace:
        return self._trace

    def is_cancelled(self) -> bool:
        return self._sender is not None and self._sender.is_cancelled()

    def get_response_sender(self) -> InferenceResponseSender:
        if self._sender is None:
            raise TritonModelException("only a request from the server has a response sender")
        return self._sender

    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        """Run this request on the model that it names. As in Triton, a decoupled call waits for its first response."""
        responses = self._send(decoupled)
        first = responses.first.result()
        return responses if decoupled else first

    def async_exec(self, decoupled: bool = False) -> "asyncio.Future[InferenceResponse | ResponseIterator]":
        """Like `exec`. The request is sent now, not when it is awaited. Cancelling the future cancels it."""
        loop = asyncio.get_running_loop()
        responses = self._send(decoupled)

        async def result() -> InferenceResponse | ResponseIterator:
            first = await asyncio.wrap_future(responses.first)
            return responses if decoupled else first

        task = loop.create_task(result())
        task.add_done_callback(lambda _: responses.cancel() if task.cancelled() else None)
        return task

    def _send(self, decoupled: bool) -> ResponseIterator:
        if not link.is_serving:
            raise TritonModelException("a model cannot call others before initialize has ended, or in finalize")
        parameters = self._parameters | {"timeout": self._timeout, "sequence_id": self._correlation_id}
        parameters |= {name: bool(self._flags & flag) for name, flag in _FLAGS.items()}
        data = RequestData(self._id, to_packed(self._inputs), self._outputs, parameters, self._trace.headers)
        return ResponseIterator(self._model, data, decoupled)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_request.inputs() if tensor.name() == name), None)
