"""Responses: those that a model sends, and those that it gets from the models that it calls."""

import json
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from opweave_server.workers.python_host.errors import ErrorCode, TritonError, TritonModelException
from opweave_server.workers.python_host.link import link
from opweave_server.workers.python_host.messages import Reply, RequestData
from opweave_server.workers.python_host.tensors import Tensor, checked_tensors, to_packed, to_tensors

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1


def checked_parameters(parameters: Mapping[str, Any] | None, types: tuple[type, ...]) -> dict[str, Any]:
    if not isinstance(parameters, Mapping | None):
        raise TritonModelException(f"parameters must be a dictionary, not {type(parameters).__name__}")
    for key, value in (parameters or {}).items():
        if not (isinstance(key, str) and isinstance(value, types)):
            names = ", ".join(kind.__name__ for kind in types)
            raise TritonModelException(f"the parameter {key!r}: {value!r} needs a str key, and a value of {names}")
        if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
            raise TritonModelException(f"the parameter {key!r} does not fit in 64 bits")
    # JSON turns a subclass, such as an enum of the model's own, into the plain type that the server can unpickle.
    return json.loads(json.dumps(dict(parameters))) if parameters else {}


class InferenceResponse:
    """The outputs of a request, or its error."""

    def __init__(
        self,
        output_tensors: Sequence[Tensor] | None = None,
        error: TritonError | str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._tensors = checked_tensors(output_tensors or ())
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)
        self._parameters = checked_parameters(parameters, (bool, int, str))

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters)

    def _to_reply(self) -> Reply:
        if self._error:
            return Reply(error=(self._error.code().name, self._error.message()))
        return Reply(to_packed(self._tensors), self._parameters)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_response.output_tensors() if tensor.name() == name), None)


class InferenceResponseSender:
    """Sends the responses to one request, from any thread."""

    def __init__(self, key: int, decoupled: bool) -> None:
        self.key, self._decoupled = key, decoupled
        self._lock = threading.Lock()
        self._closed = False
        self.cancelled = False
        self.finished = False
        """Whether the server has had the last response. Without decoupling that is the first, final flag or not."""

    def __del__(self) -> None:
        # As in Triton, a request ends once the model has let go of it.
        if not self.finished:
            error = None if self._decoupled else ("INTERNAL", "execute must give each request an InferenceResponse")
            link.send("reply", self.key, Reply(error=error), True)

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if flags not in (0, TRITONSERVER_RESPONSE_COMPLETE_FINAL):
            raise TritonModelException(f"the flags of a response are 0 or the final flag, not {flags!r}")
        if not (isinstance(response, InferenceResponse) or (response is None and flags)):
            raise TritonModelException(f"expected an InferenceResponse, not {type(response).__name__}")
        with self._lock:
            if self._closed:
                raise TritonModelException("the last response of this request has already been sent")
            if not self._decoupled and self.finished == (response is not None):
                raise TritonModelException("a model that is not decoupled must send exactly one response")
            if not self.finished:
                last = bool(flags) or not self._decoupled
                link.send("reply", self.key, response._to_reply() if response else Reply(), last)
                self.finished = last
            self._closed = bool(flags)

    def is_cancelled(self) -> bool:
        return self.cancelled


class ResponseIterator:
    """The responses of another model to one request, which is sent at once.

    As in Triton, a loop that was left early resumes where it stopped, and one that was finished starts again.
    """

    def __init__(self, model: tuple[str, str], request: RequestData, decoupled: bool) -> None:
        self._responses: list[InferenceResponse] = []
        self._position, self._complete = 0, False
        self._arrival = threading.Condition()
        self.first = Future[InferenceResponse]()
        # A running future cannot be cancelled, so it is always safe to give it its result.
        self.first.set_running_or_notify_cancel()
        self._call = link.call(self._add, "infer", *model, request, decoupled)

    def _add(self, reply: Reply, last: bool) -> None:
        error = None
        if reply.error:
            code, message = reply.error
            error = TritonError(message, ErrorCode.__members__.get(code, ErrorCode.INTERNAL))
        response = InferenceResponse(to_tensors(reply.outputs or []), error, reply.parameters)
        with self._arrival:
            self._responses.append(response)
            self._complete = last
            self._arrival.notify_all()
        if not self.first.done():
            self.first.set_result(response)

    def __iter__(self) -> "ResponseIterator":
        with self._arrival:
            if self._complete and self._position == len(self._responses):
                self._position = 0
        return self

    def __next__(self) -> InferenceResponse:
        with self._arrival:
            self._arrival.wait_for(lambda: self._complete or self._position < len(self._responses))
            if self._position == len(self._responses):
                raise StopIteration
            self._position += 1
            return self._responses[self._position - 1]

    def cancel(self) -> None:
        link.send("cancel_call", self._call)
