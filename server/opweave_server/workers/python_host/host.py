"""Takes one `TritonPythonModel` through its life: configure, initialise, execute, finalise."""

import asyncio
import inspect
import json
import os
import queue
import threading
import traceback
import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from opweave_server.workers.python_host.errors import TritonError, TritonModelException
from opweave_server.workers.python_host.importing import import_model
from opweave_server.workers.python_host.link import link
from opweave_server.workers.python_host.logger import Logger
from opweave_server.workers.python_host.messages import RequestData
from opweave_server.workers.python_host.model_config import ModelConfig, using_decoupled_model_transaction_policy
from opweave_server.workers.python_host.requests import TRITONSERVER_REQUEST_RELEASE_RESCHEDULE, InferenceRequest
from opweave_server.workers.python_host.responses import (
    TRITONSERVER_RESPONSE_COMPLETE_FINAL,
    InferenceResponse,
    InferenceResponseSender,
)

_Batch = list[tuple[RequestData, InferenceResponseSender]]


class Host:
    """`run` calls the model on the main thread, while `listen` takes the server's messages on another."""

    def __init__(self) -> None:
        self._model: Any = None
        self._config: dict[str, Any] = {}
        self._decoupled = False
        self._batches = queue.SimpleQueue[_Batch | None]()
        # Weak, since a request ends when the model lets go of its sender.
        self._senders = weakref.WeakValueDictionary[int, InferenceResponseSender]()
        self._held: dict[int, InferenceResponseSender] = {}
        """The senders of rescheduled requests, kept alive until the server sends those again."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting_loop = threading.Lock()

    def listen(self) -> None:
        """Returns when the server has gone."""
        for kind, *arguments in link.messages():
            if kind == "execute":
                self._batches.put([(data, self._sender_for(key, data)) for key, data in arguments[0].items()])
            elif kind == "cancel":
                self._cancel(*arguments)
            elif kind == "check_ready":
                threading.Thread(target=lambda: link.send("readiness", self._why_not_ready()), daemon=True).start()
            else:
                self._batches.put(None)
        self._batches.put(None)

    def _sender_for(self, key: int, data: RequestData) -> InferenceResponseSender:
        sender = self._held.pop(key) if key in self._held else InferenceResponseSender(key, self._decoupled)
        self._senders[key] = sender
        sender.cancelled |= data.cancelled
        return sender

    def _cancel(self, key: int) -> None:
        if sender := self._senders.get(key):
            sender.cancelled = True

    def run(self, setup: Mapping[str, Any]) -> None:
        try:
            self._initialize(setup)
        except Exception as error:
            return link.send("started", _described(error), False)
        link.is_serving = True
        link.send("started", None, hasattr(self._model, "is_ready"))
        while self._execute_next():
            pass
        link.is_serving = False
        try:
            if hasattr(self._model, "finalize"):
                self._model.finalize()
        except Exception as error:
            Logger.log_error(f"finalize failed: {_described(error)}")
        return None

    def _initialize(self, setup: Mapping[str, Any]) -> None:
        model_class = import_model(Path(setup["file"])).TritonPythonModel
        config = ModelConfig(json.dumps(setup["config"]))
        if hasattr(model_class, "auto_complete_config"):
            config = model_class.auto_complete_config(config)
            if not isinstance(config, ModelConfig):
                raise TritonModelException(f"auto_complete_config must return its ModelConfig, not {config!r}")
        self._config = link.ask("complete_config", json.dumps(config.as_dict()))
        self._decoupled = using_decoupled_model_transaction_policy(self._config)
        self._model = model_class()
        if not hasattr(self._model, "execute"):
            raise TritonModelException("TritonPythonModel has no method execute")
        if hasattr(self._model, "initialize"):
            self._model.initialize(setup["arguments"] | {"model_config": json.dumps(self._config)})

    def _execute_next(self) -> bool:
        """A method of its own, so that no variable keeps a batch's senders alive during the wait for the next."""
        if (batch := self._batches.get()) is None:
            return False
        self._execute(batch)
        link.send("idle", [sender.key for _, sender in batch if sender.key in self._held])
        return True

    def _execute(self, batch: _Batch) -> None:
        requests = [InferenceRequest.received(self._config["name"], *each) for each in batch]
        senders = [sender for _, sender in batch]
        try:
            responses = self._model.execute(requests)
            if inspect.iscoroutine(responses):
                running = self._start(responses)
                if self._decoupled:
                    return running.add_done_callback(partial(_fail_if_raised, senders))
                responses = running.result()
            self._respond(senders, responses)
            for request in requests:
                self._hold_if_rescheduled(request)
        except Exception as error:
            # Running each request again alone lets a faulty one fail by itself. That would be wrong for a model that
            # keeps state, or that may have sent some of its responses.
            if len(batch) == 1 or self._decoupled or "sequence_batching" in self._config:
                return _fail(senders, error)
            for data, sender in batch:
                if not sender.finished:
                    self._execute([(data, sender)])
        return None

    def _respond(self, senders: Sequence[InferenceResponseSender], responses: Any) -> None:
        """None, for all responses or for one, means that the model uses the request's sender instead."""
        if self._decoupled and responses:
            raise TritonModelException("the execute of a decoupled model must return None")
        if self._decoupled or responses is None:
            return
        if not isinstance(responses, list | tuple):
            raise TritonModelException(f"execute must return a list of responses, not {type(responses).__name__}")
        if len(responses) != len(senders):
            raise TritonModelException(f"execute returned {len(responses)} responses for {len(senders)} requests")
        for sender, response in zip(senders, responses, strict=True):
            if response is not None and not sender.finished:
                sender.send(response, TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _hold_if_rescheduled(self, request: InferenceRequest) -> None:
        sender = request.get_response_sender()
        if request.release_flags != TRITONSERVER_REQUEST_RELEASE_RESCHEDULE or sender.finished:
            return
        if not self._config.get("sequence_batching", {}).get("iterative_sequence"):
            raise TritonModelException("to reschedule requests, set sequence_batching { iterative_sequence: true }")
        if sender.cancelled:
            error = TritonError("the request was cancelled", TritonError.CANCELLED)
            sender.send(InferenceResponse(error=error), TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        else:
            self._held[sender.key] = sender

    def _why_not_ready(self) -> str | None:
        try:
            ready = self._model.is_ready()
            if inspect.iscoroutine(ready):
                ready = self._start(ready).result()
        except Exception as error:
            return f"its is_ready() raised {_described(error)}"
        return None if ready is True else f"its is_ready() returned {ready!r}"

    def _start(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        """All of a model's coroutines share one event loop, which has a thread of its own."""
        with self._starting_loop:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=run_or_die, args=[self._loop.run_forever], daemon=True).start()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)


def run_or_die(work: Callable[[], None]) -> None:
    """End the process at once if one of the host's threads fails, as by `sys.exit` or a MemoryError.

    It would otherwise live on and never answer, since an ordinary exit waits for the model's threads and children.
    """
    try:
        work()
    except BaseException as error:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            os._exit((error.code or 0) & 0xFF)
        Logger.log_error(f"its process ends: {_described(error)}")
        os._exit(1)


def _fail_if_raised(senders: list[InferenceResponseSender], done: Future[Any]) -> None:
    if not done.cancelled() and (error := done.exception()):
        _fail(senders, error)
    # The future may live on until the garbage collector runs, and must not keep the requests open.
    senders.clear()


def _fail(senders: Sequence[InferenceResponseSender], error: BaseException) -> None:
    unfinished = [sender for sender in senders if not sender.finished]
    if not unfinished:
        Logger.log_error(f"execute failed after its last response: {_described(error)}")
    for sender in unfinished:
        # Another of the model's threads may have finished the request meanwhile.
        with suppress(TritonModelException):
            sender.send(InferenceResponse(error=_described(error)), TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def _described(error: BaseException) -> str:
    """The error, and the last line outside this package that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [f for f in frames if not f.filename.startswith((str(Path(__file__).parent), "<frozen"))]
    where = f" ({Path(places[-1].filename).name}, line {places[-1].lineno})" if places else ""
    return f"{type(error).__name__}: {error}{where}"
