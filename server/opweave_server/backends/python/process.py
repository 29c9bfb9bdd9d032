"""One running copy of a Python model: its start, its calls to the server, its readiness and its end."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from opweave import ModelError
from opweave_server.backends.python.calls import Calls, CompleteConfig
from opweave_server.backends.python.courier import Courier
from opweave_server.backends.version import LoadRequest
from opweave_server.workers.python_host import launching
from opweave_server.workers.python_host.messages import Reply
from opweave_server.workers.supervisor import Process, describe_exit

# Triton's limit.
_IS_READY_SECONDS = 5
_FINALIZE_SECONDS = 10
# However short runs must be, an interpreter and its imports take a while.
_LEAST_START_SECONDS = 20


class ModelProcess:
    """Handles a child's messages, except those about the requests that it executes, which go to `on_execution`."""

    on_execution: Callable[..., None]
    on_death: Callable[[int], None] | None = None

    def __init__(self, process: Process, load: LoadRequest, complete_config: CompleteConfig) -> None:
        self.process = process
        self._started: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._readiness: asyncio.Future[str | None] | None = None
        self._has_is_ready = False
        self.courier = Courier(process, load.resources.workers)
        self.memory = load.resources.graph_workers.program_memory
        self.exit_status: int | None = None
        """Set once its last message has been acted on."""
        self._calls = Calls(load, complete_config, self.courier)
        process.on_message = self._on_message
        process.on_end = lambda status: self.courier.deliver(partial(self._on_end, status))
        if process.ended.done():
            self._on_end(process.ended.result())

    @classmethod
    async def start(
        cls, load: LoadRequest, setup: Mapping[str, Any], complete_config: CompleteConfig
    ) -> "ModelProcess":
        """Returns once the model is initialised."""
        resources = load.resources
        process = await resources.supervisor.spawn(launching.__name__)
        seconds = max(resources.max_run_seconds, _LEAST_START_SECONDS)
        try:
            model = cls(process, load, complete_config)
            process.send(setup)
            if not (await asyncio.wait([model._started], timeout=seconds))[0]:
                model._started.set_result(f"it did not initialise within {seconds:g} seconds (--max-run-seconds)")
            if problem := model._started.result():
                raise ModelError(f"{setup['file']}: {problem}")
        except BaseException:
            process.kill()
            raise
        model.memory.add(process, load.name)
        return model

    async def stop(self) -> None:
        """Let the model finalise, and kill it if that takes too long."""
        self.courier.send("stop")
        await self.process.wait(_FINALIZE_SECONDS)

    async def why_not_ready(self) -> str | None:
        """What the model's own `is_ready` says. Checks that overlap share one call of it."""
        if not self._has_is_ready or self.process.ended.done():
            return None
        if self._readiness is None:
            self._readiness = asyncio.get_running_loop().create_future()
            self.process.send("check_ready")
        try:
            return await asyncio.wait_for(asyncio.shield(self._readiness), _IS_READY_SECONDS)
        except TimeoutError:
            return f"its is_ready() did not return within {_IS_READY_SECONDS} seconds"

    def _on_message(self, kind: str, *arguments: Any) -> None:
        message: tuple[Any, ...] = kind, *arguments
        match message:
            case "reply", _, Reply(outputs=list(packed)), _:
                self.courier.deliver_tensors(packed, partial(self._act_on, kind, *arguments))
            case "call", number, "infer", name, version, data, decoupled:
                infer = partial(self._calls.infer, number, name, version, data, decoupled)
                self.courier.deliver_tensors(data.inputs, infer)
            case _:
                self.courier.deliver(partial(self._act_on, kind, *arguments))

    def _act_on(self, kind: str, *arguments: Any) -> None:
        match kind:
            case "call":
                self._calls.call(*arguments)
            case "cancel_call":
                self._calls.cancel(*arguments)
            case "drop_metric_family":
                self._calls.drop_metric_family(*arguments)
            case "started":
                problem, self._has_is_ready = arguments
                self._calls.is_initializing = False
                if not self._started.done():
                    self._started.set_result(problem)
            case "readiness":
                self._set_readiness(*arguments)
            case _:
                self.on_execution(kind, *arguments)

    def _set_readiness(self, problem: str | None) -> None:
        if self._readiness:
            self._readiness.set_result(problem)
        self._readiness = None

    def _on_end(self, status: int) -> None:
        self.exit_status, problem = status, f"its process {describe_exit(status)}"
        if not self._started.done():
            self._started.set_result(problem)
        self._set_readiness(problem)
        self._calls.close()
        if self.on_death:
            self.on_death(status)
