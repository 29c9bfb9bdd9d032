"""What a Python model may ask of the server: other models' answers, model control, and custom metrics."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from opweave import Error
from opweave_server.backends.python.courier import Courier
from opweave_server.backends.version import LoadRequest
from opweave_server.protocol.errors import BadRequest, RequestError, as_request_error
from opweave_server.protocol.signature import Signature
from opweave_server.scheduling.internal_request import InternalRequest, Listener
from opweave_server.scheduling.pipeline import Answers
from opweave_server.workers.python_host.messages import Reply, RequestData

CompleteConfig = Callable[[str], dict[str, Any]]
"""Checks the JSON that `auto_complete_config` left, and fills in its defaults."""


class _ModelRequest(InternalRequest):
    """A request from a Python model to another model."""

    def __init__(self, data: RequestData, inputs: Answers, decoupled: bool, listener: Listener) -> None:
        super().__init__(inputs, data.outputs, data.parameters, listener)
        self.id, self._trace_headers, self._decoupled = data.id, data.trace_headers, decoupled

    @property
    def headers(self) -> Mapping[str, str]:
        return self._trace_headers

    def decode(self, signature: Signature) -> None:
        if signature.decoupled and not self._decoupled:
            raise BadRequest(f"model '{signature.name}' is decoupled, so call it with exec(decoupled=True)")
        super().decode(signature)


class Calls:
    """Answers the calls of one process, and undoes what they left behind when it ends."""

    def __init__(self, load: LoadRequest, complete_config: CompleteConfig, courier: Courier) -> None:
        self.is_initializing = True
        self._load, self._courier = load, courier
        self._metrics = load.resources.custom_metrics
        self._metric_families: set[int] = set()
        self._requests: dict[int, InternalRequest] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._functions: dict[str, Callable[..., Any]] = {
            "complete_config": complete_config,
            "load_model": self._load_model,
            "unload_model": self._unload_model,
            "is_model_ready": load.control.is_ready,
            "add_metric_family": self._add_metric_family,
            "add_metric": self._for_family(self._metrics.add_series),
            "update_metric": self._for_family(self._metrics.update),
            "read_metric": self._for_family(self._metrics.read),
        }

    def call(self, number: int, function: str, *arguments: Any) -> None:
        task = asyncio.ensure_future(self._answer(number, self._functions[function], arguments))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def cancel(self, number: int) -> None:
        if (request := self._requests.get(number)) and not request.abandoned:
            request.abandon()

    def drop_metric_family(self, handle: int) -> None:
        self._metric_families.remove(handle)
        self._metrics.drop_family((self, handle))

    def close(self) -> None:
        for number in list(self._requests):
            self.cancel(number)
        # After the calls that came just before the end, since one of them may still add a family.
        asyncio.get_running_loop().call_soon(self._drop_metric_families)

    def _drop_metric_families(self) -> None:
        for handle in list(self._metric_families):
            self.drop_metric_family(handle)

    async def _answer(self, number: int, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        try:
            answer = function(*arguments)
            if asyncio.iscoroutine(answer):
                answer = await answer
        except Exception as error:
            answer = _failed(BadRequest(error) if isinstance(error, ValueError | Error) else as_request_error(error))
        self._courier.send("answer", number, answer, True)

    def infer(self, number: int, name: str, version: str, data: RequestData, decoupled: bool, inputs: Answers) -> None:
        request = self._requests[number] = _ModelRequest(data, inputs, decoupled, partial(self._forward, number))
        self._load.route(name, version, request)

    def _forward(
        self, number: int, request: InternalRequest, outcome: Answers | RequestError | None, last: bool
    ) -> None:
        if last:
            del self._requests[number]
        if outcome is None or isinstance(outcome, RequestError):
            return self._courier.send("answer", number, Reply() if outcome is None else _failed(outcome), last)
        parameters = request.response_parameters
        return self._courier.send_tensors(
            [outcome], lambda packed: ("answer", number, Reply(packed[0], parameters), last)
        )

    async def _load_model(self, name: str, config: str | None, files: Mapping[str, bytes]) -> None:
        self._check_not_own_load(name)
        if self.is_initializing and self._load.control.loads_take_turns:
            raise BadRequest("with --memory-budget, models load one at a time, so initialize cannot load another")
        await self._load.control.load(name, config, files)

    async def _unload_model(self, name: str, with_dependents: bool) -> None:
        self._check_not_own_load(name)
        await self._load.control.unload(name, with_dependents)

    def _check_not_own_load(self, name: str) -> None:
        """Refuse to let a model load or unload itself in `initialize`, which would deadlock."""
        if self.is_initializing and name == self._load.name:
            raise BadRequest(f"model '{name}' cannot load or unload itself in initialize")

    def _add_metric_family(self, handle: int, name: str, description: str, kind: str) -> None:
        self._metrics.add_family((self, handle), name, description, kind)
        self._metric_families.add(handle)

    def _for_family(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Each process numbers its own families, so a number alone does not name an owner."""
        return lambda handle, *arguments: method((self, handle), *arguments)


def _failed(error: RequestError) -> Reply:
    return Reply(error=(error.grpc_code, str(error)))
