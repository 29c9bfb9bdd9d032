"""One running copy of a Python model: its start, its calls to the server, its readiness and its end."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from opweave import ModelError
from opweave_server.backends.python.calls import Calls, CompleteConfig
from opweave_server.backends.version import LoadRequest
from opweave_server.workers.python_child import Child

# Triton's limit.
_IS_READY_SECONDS = 5


class ModelProcess:
    """Handles a child's messages, except those about the requests that it executes, which go to `on_execution`."""

    on_execution: Callable[..., None]

    def __init__(self, load: LoadRequest, setup: Mapping[str, Any], complete_config: CompleteConfig) -> None:
        loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[int] = loop.create_future()
        """Its exit status."""
        self._started: asyncio.Future[str | None] = loop.create_future()
        self._readiness: asyncio.Future[str | None] | None = None
        self._has_is_ready = False
        self.child = Child(setup, self._on_message)
        self._calls = Calls(load, complete_config, self.child.send)

    @classmethod
    async def start(
        cls, load: LoadRequest, setup: Mapping[str, Any], complete_config: CompleteConfig
    ) -> "ModelProcess":
        """Returns once the model is initialised."""
        process = cls(load, setup, complete_config)
        try:
            if problem := await asyncio.shield(process._started):
                raise ModelError(f"{setup['file']}: {problem}")
        except BaseException:
            process.child.kill()
            raise
        return process

    async def why_not_ready(self) -> str | None:
        """What the model's own `is_ready` says. Checks that overlap share one call of it."""
        if not self._has_is_ready or self.ended.done():
            return None
        if self._readiness is None:
            self._readiness = asyncio.get_running_loop().create_future()
            self.child.send("check_ready")
        try:
            return await asyncio.wait_for(asyncio.shield(self._readiness), _IS_READY_SECONDS)
        except TimeoutError:
            return f"its is_ready() did not return within {_IS_READY_SECONDS} seconds"

    def _on_message(self, kind: str, *arguments: Any) -> None:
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
                self._started.set_result(problem)
            case "readiness":
                self._set_readiness(*arguments)
            case "ended":
                self._on_end(*arguments)
            case _:
                self.on_execution(kind, *arguments)

    def _set_readiness(self, problem: str | None) -> None:
        if self._readiness:
            self._readiness.set_result(problem)
        self._readiness = None

    def _on_end(self, status: int) -> None:
        problem = f"its process ended with status {status}"
        if not self._started.done():
            self._started.set_result(problem)
        self._set_readiness(problem)
        self._calls.close()
        self.ended.set_result(status)
