"""A request that the server makes itself: a step of an ensemble, a Python model's call, a warm-up."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from opweave import Array
from opweave_server.protocol.datatypes import datatype_of
from opweave_server.protocol.errors import RequestError
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Signature, TensorInfo
from opweave_server.scheduling.pipeline import Answers

Route: TypeAlias = Callable[[str, str, Request], None]
"""Sends a request to a model, by name and version."""
Listener: TypeAlias = Callable[["InternalRequest", Answers | RequestError | None, bool], None]
"""Gets each outcome of a request, and whether it is the last."""


class InternalRequest(Request):
    """A request whose inputs are already arrays, and whose answers go to a listener in place of a client."""

    streams = replies_in_binary = True
    origin: Request | None = None
    """The request that it is a step of."""

    def __init__(
        self, inputs: Answers, outputs: Sequence[str], parameters: Mapping[str, Any], listener: Listener
    ) -> None:
        """No `outputs` means all of them."""
        super().__init__(sum(array.nbytes for array in inputs.values()))
        self._given, self._outputs, self._listener = inputs, outputs, listener
        self.parameters = parameters

    @property
    def headers(self) -> Mapping[str, str]:
        return self.origin.headers if self.origin else {}

    def bytes_to_parse(self) -> int:
        return 0

    def decode(self, signature: Signature) -> None:
        self.inputs = {}
        for name, given in self._given.items():
            array = fitted(given, signature.input(name))
            incoming = signature.incoming(name, datatype_of(array.dtype) or array.dtype.name, list(array.shape))
            signature.add_input(self.inputs, incoming, array)
        signature.check_together(self.inputs)
        self.wanted = [signature.wanted(name, {}) for name in self._outputs] or signature.all_outputs()

    def encode(self, signature: Signature, answers: Answers) -> Answers:
        return {wanted.name: answers[wanted.tensor.name] for wanted in self.wanted if wanted.tensor.name in answers}

    def send_more(self, reply: Answers | RequestError) -> None:
        self._listener(self, reply, False)

    def send(self, reply: Answers | None) -> None:
        self._listener(self, reply, True)

    def refuse(self, error: RequestError) -> None:
        self._listener(self, error, True)


def fitted(array: Array, info: TensorInfo) -> Array:
    """Between a model that has a batch axis and one that has none, Triton adds or drops a first axis of 1."""
    if info.shape is not None and array.ndim == len(info.shape) - 1:
        return array[None]
    if info.shape is not None and array.ndim == len(info.shape) + 1 and len(array) == 1:
        return array[0, ...]
    return array
