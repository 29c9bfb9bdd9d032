"""The layer of a model that has several signatures, each with its own graph and queue."""

from collections.abc import Mapping

from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Signature
from opweave_server.scheduling.pipeline import Layer, Pipeline, Sink, Stage


class BySignature(Layer):
    """Starts each request on the stages of the signature that it names, or else of the default one."""

    def __init__(self, inner: Stage, others: Mapping[Signature, Pipeline]) -> None:
        """Only the stages of `others` are used. They report to this layer's pipeline from now on."""
        super().__init__(inner)
        self._others = others

    def attach(self, pipeline: Pipeline, outer: Sink) -> None:
        super().attach(pipeline, outer)
        for other in self._others.values():
            other.stages[0].attach(pipeline, self)

    @property
    def depth(self) -> int:  # type: ignore[override]
        return sum(other.queue_depth for other in self._others.values())

    def start(self, request: Request) -> None:
        other = self._others.get(request.chosen or request.choose(self.pipeline.signature, ""))
        (other.stages[0] if other else self.inner).start(request)

    async def close(self) -> None:
        for other in self._others.values():
            await other.close()
        await super().close()
