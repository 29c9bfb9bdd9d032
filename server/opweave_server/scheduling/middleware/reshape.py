"""The `reshape` of a config: tensors have one shape for clients and another for the model."""

from collections.abc import Mapping, Sequence

from opweave import Array
from opweave_server.protocol.errors import RequestError
from opweave_server.protocol.request import Request
from opweave_server.scheduling.pipeline import Answers, Layer, Stage

Reshape = tuple[Sequence[int], Sequence[int]]
"""From one shape to another, batch axis included. Their free sizes, -1, correspond in order."""


class Reshaping(Layer):
    """Reshapes inputs on their way to the model, and outputs on their way back."""

    def __init__(self, inner: Stage, inputs: Mapping[str, Reshape], outputs: Mapping[str, Reshape]) -> None:
        super().__init__(inner)
        self._inputs, self._outputs = inputs, outputs

    def start(self, request: Request) -> None:
        request.inputs = _reshaped(request.inputs, self._inputs)
        super().start(request)

    def emit(self, request: Request, answers: Answers | RequestError) -> None:
        super().emit(request, answers if isinstance(answers, RequestError) else _reshaped(answers, self._outputs))

    def succeed(self, request: Request, answers: Answers | None, started: float, computed: float) -> None:
        try:
            answers = answers and _reshaped(answers, self._outputs)
        except RequestError as error:
            return self.fail(request, error)
        return super().succeed(request, answers, started, computed)


def _reshaped(tensors: Answers, reshapes: Mapping[str, Reshape]) -> dict[str, Array]:
    result = dict(tensors)
    for name in tensors.keys() & reshapes.keys():
        old, new = reshapes[name]
        try:
            free = [size for size, declared in zip(tensors[name].shape, old, strict=True) if declared < 0]
            result[name] = tensors[name].reshape([size if size >= 0 else free.pop(0) for size in new])
        except ValueError:
            raise RequestError(f"'{name}' has shape {list(tensors[name].shape)}, and the config says {old}") from None
    return result
