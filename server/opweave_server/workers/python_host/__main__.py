"""Imports a model, and executes the batches that the server sends."""

import asyncio
import importlib.util
import inspect
import json
import logging
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opweave_server.workers.python_host import backend_utils as utils
from opweave_server.workers.python_host.link import Link

_FINAL = utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_RESERVED = ("sequence_id", "sequence_start", "sequence_end", "timeout", "priority", "binary_data_output")
# How long a model that is busy gets to finish once the server has gone.
_ORPHAN_SECONDS = 10


class _Host:
    def __init__(self, setup: dict[str, Any]) -> None:
        file, self.config = Path(setup["file"]), setup["config"]
        sys.modules["triton_python_backend_utils"] = utils
        utils.model_folder = str(file.parent)
        # The model's folder is watched for changes, and cached bytecode could outlive a quick edit.
        sys.dont_write_bytecode = True
        sys.path[:0] = [str(file.parent), str(file.parents[1])]
        spec = importlib.util.spec_from_file_location(file.stem, file)
        assert spec and spec.loader
        module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if hasattr(module.TritonPythonModel, "auto_complete_config"):
            self.config = module.TritonPythonModel.auto_complete_config(utils.ModelConfig(self.config)).as_dict()
        self.model = module.TritonPythonModel()
        if hasattr(self.model, "initialize"):
            self.model.initialize(setup["arguments"] | {"model_config": json.dumps(self.config)})
        self._decoupled = utils.using_decoupled_model_transaction_policy(self.config)
        self._loop = asyncio.new_event_loop()
        if inspect.iscoroutinefunction(self.model.execute):
            threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def execute(self, batch: Sequence[Any]) -> None:
        requests = [self._request(*described) for described in batch]
        try:
            responses = self.model.execute(requests)
            if inspect.iscoroutine(responses):
                running = asyncio.run_coroutine_threadsafe(responses, self._loop)
                if self._decoupled:
                    return running.add_done_callback(lambda done: _fail(requests, done.exception()))
                responses = running.result()
            if not self._decoupled:
                _respond(requests, responses)
        except Exception as error:
            # So that a faulty request fails alone. With state or replies under way, running again would be wrong.
            if len(batch) == 1 or self._decoupled or "sequence_batching" in self.config:
                return _fail(requests, error)
            for described, request in zip(batch, requests, strict=True):
                if not request.get_response_sender().closed:
                    self.execute([described])
        return None

    def _request(
        self, key: int, request_id: str | None, inputs: Any, outputs: list[str], parameters: dict[str, Any]
    ) -> utils.InferenceRequest:
        return utils.InferenceRequest(
            model_name=self.config["name"],
            inputs=utils.tensors({name: array.copy() for name, array in inputs.items()}),
            requested_output_names=outputs,
            request_id=request_id or "",
            correlation_id=parameters.get("sequence_id", 0),
            flags=bool(parameters.get("sequence_start")) + 2 * bool(parameters.get("sequence_end")),
            timeout=parameters.get("timeout", 0),
            parameters={name: value for name, value in parameters.items() if name not in _RESERVED},
            sender=utils.InferenceResponseSender(key),
        )


def _respond(requests: Sequence[utils.InferenceRequest], responses: Any) -> None:
    if responses is not None and len(responses) != len(requests):
        raise utils.TritonModelException(f"execute returned {len(responses)} responses for {len(requests)} requests")
    for request, response in zip(requests, responses or [None] * len(requests), strict=True):
        if not (sender := request.get_response_sender()).closed:
            if not isinstance(response, utils.InferenceResponse):
                raise utils.TritonModelException("execute must return an InferenceResponse for each request")
            sender.send(response, _FINAL)


def _fail(requests: Sequence[utils.InferenceRequest], error: BaseException | None) -> None:
    for request in requests if error else ():
        if not (sender := request.get_response_sender()).closed:
            sender.send(utils.InferenceResponse(error=_described(error)), _FINAL)


def _described(error: BaseException | None) -> str:
    """The error, and the last line outside this package that it passed through."""
    frames = traceback.extract_tb(error.__traceback__ if error else None)
    places = [f for f in frames if not f.filename.startswith((str(Path(__file__).parent), "<frozen"))]
    where = f" ({Path(places[-1].filename).name}, line {places[-1].lineno})" if places else ""
    return f"{type(error).__name__}: {error}{where}"


def _read_then_leave(link: Link) -> None:
    link.read()
    threading.Event().wait(_ORPHAN_SECONDS)
    os._exit(1)


def main() -> None:
    link = utils.link
    # A process that the model starts must not keep the socket open after this one has died.
    os.set_inheritable(link.connection.fileno(), False)
    setup = link.connection.recv()
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {setup['config']['name'].replace('%', '%%')}: %(message)s")
    logging.getLogger("opweave").setLevel(setup["log_level"])
    try:
        host = _Host(setup)
    except Exception as error:
        return link.send(_described(error), None)
    link.send(None, host.config)
    threading.Thread(target=_read_then_leave, args=[link], daemon=True).start()
    for batch in iter(link.batches.get, None):
        host.execute(batch)
        link.send("idle")
    if hasattr(host.model, "finalize"):
        host.model.finalize()
    return None


main()
