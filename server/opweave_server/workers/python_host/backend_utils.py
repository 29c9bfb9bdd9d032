"""What a model imports as `triton_python_backend_utils`. Names and arguments are those that such models use."""

import asyncio
import json
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from opweave_server.workers.python_host.link import Link

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_MEMORY_CPU, TRITONSERVER_MEMORY_GPU = 0, 2
TRITON_STRING_TO_NUMPY: dict[str, type] = {
    "TYPE_BOOL": bool,
    "TYPE_STRING": np.object_,
    **{f"TYPE_FP{bits}": np.dtype(f"float{bits}").type for bits in (16, 32, 64)},
    **{f"TYPE_{kind.upper()}{n}": np.dtype(f"{kind}{n}").type for kind in ("int", "uint") for n in (8, 16, 32, 64)},
}

link = Link(int(sys.argv[1]))
# The host sets this before it imports the model.
model_folder = ""


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG = "UNKNOWN", "INTERNAL", "NOT_FOUND", "INVALID_ARGUMENT"
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = "UNAVAILABLE", "UNIMPLEMENTED", "ALREADY_EXISTS", "CANCELLED"

    def __init__(self, message: str, code: str = INTERNAL) -> None:
        self._message, self._code = str(message), code

    def message(self) -> str:
        return self._message

    def code(self) -> str:
        return self._code


class Tensor:
    def __init__(self, name: str, numpy_array: npt.NDArray[Any]) -> None:
        array = np.asarray(numpy_array)
        if array.dtype.kind in "OSU":
            items = [item if isinstance(item, bytes) else str(item).encode() for item in array.ravel().tolist()]
            array = np.array(items, object).reshape(array.shape)
        self._name, self._array = name, array if array.flags.writeable else array.copy()

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> npt.NDArray[Any]:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self._array.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    @staticmethod
    def from_dlpack(name: str, tensor: Any) -> "Tensor":
        exporter: Any = tensor if hasattr(tensor, "__dlpack__") else _Capsule(tensor)
        return Tensor(name, np.from_dlpack(exporter))


@dataclass
class _Capsule:
    """NumPy only takes an object that makes a DLPack capsule, and models pass the capsule itself."""

    capsule: Any

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule


class InferenceResponse:
    def __init__(self, output_tensors: Sequence[Tensor] = (), error: TritonError | str | None = None) -> None:
        self._tensors = list(output_tensors or ())
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error


class InferenceResponseSender:
    def __init__(self, key: int) -> None:
        self._key = key

    def __del__(self) -> None:
        # As in Triton, a request ends once the model has let go of it.
        if not self.closed:
            link.dropped.put(self._key)

    @property
    def closed(self) -> bool:
        return self._key not in link.cancelled

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if self.closed:
            raise TritonModelException("the last response of this request has already been sent")
        error = response.error() if response else None
        answers = _arrays(response.output_tensors()) if response else None
        last = bool(flags & TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        link.send("reply", self._key, answers, error and (error.code(), error.message()), last)
        if last:
            del link.cancelled[self._key]

    def is_cancelled(self) -> bool:
        return link.cancelled.get(self._key, False)


@dataclass
class PreferredMemory:
    preferred_memory_type: int
    preferred_device_id: int = 0


class InferenceRequest:
    def __init__(
        self,
        *,
        model_name: str,
        inputs: Sequence[Tensor],
        requested_output_names: Sequence[str],
        request_id: str = "",
        correlation_id: int | str = 0,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        parameters: Mapping[str, Any] | str | None = None,
        preferred_memory: PreferredMemory | None = None,
        trace: Any = None,
        sender: InferenceResponseSender | None = None,
    ) -> None:
        self._model = model_name, "" if int(model_version) < 0 else str(model_version)
        self._inputs, self._outputs, self._id = list(inputs), list(requested_output_names), request_id
        self._correlation_id, self._flags, self._timeout, self._sender = correlation_id, flags, timeout, sender
        self._parameters = json.loads(parameters or "{}") if isinstance(parameters, str) else dict(parameters or {})

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def requested_output_names(self) -> list[str]:
        return self._outputs

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def timeout(self) -> int:
        return self._timeout

    def parameters(self) -> str:
        return json.dumps(self._parameters)

    def trace(self) -> None:
        return None

    def is_cancelled(self) -> bool:
        return self._sender is not None and self._sender.is_cancelled()

    def get_response_sender(self) -> InferenceResponseSender:
        if self._sender is None:
            raise TritonModelException("only a request from the server has a response sender")
        return self._sender

    def exec(self, decoupled: bool = False) -> InferenceResponse | Iterator[InferenceResponse]:
        """Run this request on another model of the server."""
        parameters = self._parameters | {
            "timeout": self._timeout,
            "sequence_id": self._correlation_id,
            "sequence_start": bool(self._flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_START),
            "sequence_end": bool(self._flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_END),
        }
        replies = link.call(*self._model, _arrays(self._inputs), self._outputs, parameters)
        responses = (
            InferenceResponse(tensors(answers), error and TritonError(*error[::-1])) for answers, error in replies
        )
        if decoupled:
            return responses
        response, *more = responses
        return InferenceResponse(error="the model is decoupled, so call exec(decoupled=True)") if more else response

    async def async_exec(self, decoupled: bool = False) -> InferenceResponse | Iterator[InferenceResponse]:
        return await asyncio.to_thread(self.exec, decoupled)


class ModelConfig:
    """What `auto_complete_config` is given."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        self._config["max_batch_size"] = self._config["max_batch_size"] or max_batch_size

    def set_dynamic_batching(self) -> None:
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, policy: Mapping[str, Any]) -> None:
        self._config.setdefault("model_transaction_policy", dict(policy))

    def add_input(self, input: Mapping[str, Any]) -> None:
        if get_input_config_by_name(self._config, input["name"]) is None:
            self._config["input"].append(dict(input))

    def add_output(self, output: Mapping[str, Any]) -> None:
        if get_output_config_by_name(self._config, output["name"]) is None:
            self._config["output"].append(dict(output))


class Logger:
    VERBOSE, INFO, WARNING, ERROR = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR
    _log = logging.getLogger("opweave")
    log_verbose, log_info, log_warn, log_error = _log.debug, _log.info, _log.warning, _log.error

    @classmethod
    def log(cls, message: str, level: int = INFO) -> None:
        cls._log.log(level, message)


def get_input_tensor_by_name(request: InferenceRequest, name: str) -> Tensor | None:
    return next((tensor for tensor in request.inputs() if tensor.name() == name), None)


def get_output_tensor_by_name(response: InferenceResponse, name: str) -> Tensor | None:
    return next((tensor for tensor in response.output_tensors() if tensor.name() == name), None)


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((entry for entry in model_config.get("input", ()) if entry["name"] == name), None)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return get_input_config_by_name({"input": model_config.get("output", ())}, name)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type_string: str) -> type:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def get_model_dir() -> str:
    return model_folder


def tensors(arrays: Mapping[str, npt.NDArray[Any]] | None) -> list[Tensor]:
    return [Tensor(name, array) for name, array in (arrays or {}).items()]


def _arrays(given: Sequence[Tensor]) -> dict[str, npt.NDArray[Any]]:
    return {tensor.name(): tensor.as_numpy() for tensor in given}
