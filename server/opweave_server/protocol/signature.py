"""A model's tensors as clients see them, and the checks on a request against them."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opweave import Array
from opweave.errors import quoted
from opweave.graph import DEFAULT_SIGNATURE, DType, Quantization, SignatureDef, shapes_agree
from opweave_server.protocol.datatypes import dtype_of
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.protocol.shared_memory import Regions, Span

MOST_AXES = 32
_MOST_ELEMENTS = 1 << 48
_MOST_REMEMBERED_HEADERS = 4096


@dataclass(frozen=True)
class TensorInfo:
    """One input or output of a model, as its metadata describes it."""

    name: str
    datatype: str
    shape: tuple[int | None, ...] | None
    """With the batch axis. None if even the rank is free."""
    optional: bool = False
    quantization: Quantization | None = None
    labels: Sequence[str] = ()
    aliases: Sequence[str] = ()

    @property
    def dims(self) -> list[int]:
        return [-1] if self.shape is None else [-1 if size is None else size for size in self.shape]

    @property
    def listed_labels(self) -> list[str]:
        """`labels` without the empty ones at the end, which the last line break of a label file leaves."""
        labels = list(self.labels)
        while labels and not labels[-1]:
            labels.pop()
        return labels

    def takes(self, datatype: object) -> bool:
        """A quantised input also takes the real numbers that its integers stand for."""
        return datatype == self.datatype or (datatype == "FP32" and self.quantization is not None)

    def metadata(self) -> dict[str, Any]:
        described: dict[str, Any] = {"name": self.name, "datatype": self.datatype, "shape": self.dims}
        if quantization := self.quantization:
            described["parameters"] = {
                "scale": quantization.scale.tolist(),
                "zero_point": quantization.zero_point.tolist(),
            }
        return described


@dataclass(frozen=True, slots=True)
class Incoming:
    """An input of a request whose name, datatype and shape are valid, and whose data is still to be read."""

    tensor: TensorInfo
    datatype: str
    dtype: DType
    shape: tuple[int, ...]
    size: int

    def error(self, cause: str) -> BadRequest:
        return BadRequest(f"input '{self.tensor.name}' {cause}")

    def check_count(self, count: int) -> None:
        if count != self.size:
            raise self.error(f"has {count} elements, and its shape {list(self.shape)} needs {self.size}")


@dataclass(frozen=True, slots=True)
class RequestedOutput:
    """An output as one request asks for it."""

    tensor: TensorInfo
    name: str
    binary: bool = False
    classes: int = 0
    dequantize: bool = False
    span: Span | None = None
    """Where in shared memory to put it."""


@dataclass(eq=False)
class Signature:
    """The inputs and outputs of one model version. Codecs use it to check a request while they decode it."""

    name: str
    version: str
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    regions: Regions
    batched: bool = False
    """Whether the first axis counts samples."""
    most_rows: int = 0
    """The config's max_batch_size, or 0 for no limit."""
    decoupled: bool = False
    file_signature: str = ""
    """The config's parameter `signature`."""
    named: Mapping[str, "NamedSignature"] = field(default_factory=dict)
    """All the signatures of a SavedModel, this one included."""

    def __post_init__(self) -> None:
        outputs = self.outputs
        self._inputs, self._outputs = _by_name(self.inputs), _by_name(outputs)
        self._all_outputs = [
            [RequestedOutput(tensor, tensor.name, binary) for tensor in outputs] for binary in (False, True)
        ]
        self._passed: dict[tuple[Any, ...], Incoming] = {}
        self.layouts: dict[Hashable, Any] = {}
        """The layouts of recent requests, by their outlines. See layouts.py."""

    def called(self, name: Any) -> "Signature":
        """The signature of this version that a request names. No name is the default one."""
        name = name or DEFAULT_SIGNATURE
        if not self.named and name in (DEFAULT_SIGNATURE, self.file_signature):
            return self
        if not isinstance(name, str) or name not in self.named:
            served = quoted([key for key, each in self.named.items() if each.served] or [DEFAULT_SIGNATURE])
            raise BadRequest(f"model '{self.name}' is not served under the signature {shown(name)}, only {served}")
        if (signature := self.named[name].served) is None:
            raise BadRequest(f"model '{self.name}' cannot serve its signature '{name}': {self.named[name].problem}")
        return signature

    def incoming(self, name: Any, datatype: Any, shape: Any) -> Incoming:
        """Check an input's header, as a client sent it. Most requests repeat one, so the result is cached."""
        try:
            incoming = self._passed[name, datatype, *shape]
            # As keys, True and 1.0 are equal to 1, and they are not valid sizes.
            for size in shape:
                if type(size) is not int:
                    break
            else:
                return incoming
        except (KeyError, TypeError):
            pass
        incoming = self._check(name, datatype, shape)
        if len(self._passed) >= _MOST_REMEMBERED_HEADERS:
            self._passed.clear()
        if shape:
            self._passed[name, datatype, *shape] = incoming
        return incoming

    def _check(self, name: Any, datatype: Any, shape: Any) -> Incoming:
        tensor = self.input(name)
        if not tensor.takes(datatype):
            raise BadRequest(f"input '{name}' has datatype {shown(datatype)}, and the model takes {tensor.datatype}")
        if not isinstance(shape, list) or len(shape) > MOST_AXES or any(type(n) is not int or n < 0 for n in shape):
            raise BadRequest(f"input '{name}' has shape {shown(shape)}, not a list of up to {MOST_AXES} sizes")
        if tensor.shape is not None and not shapes_agree(tensor.shape, tuple(shape)):
            raise BadRequest(f"input '{name}' has shape {shown(shape)}, and the model takes {tensor.dims}")
        if math.prod(size or 1 for size in shape) > _MOST_ELEMENTS:
            raise BadRequest(f"input '{name}' has shape {shown(shape)}, which is too large")
        if self.most_rows and shape and shape[0] > self.most_rows:
            raise BadRequest(f"input '{name}' has a batch size of {shape[0]}, and max_batch_size is {self.most_rows}")
        return Incoming(tensor, datatype, dtype_of(datatype), tuple(shape), math.prod(shape))

    def input(self, name: Any) -> TensorInfo:
        if not isinstance(name, str) or name not in self._inputs:
            raise BadRequest(f"unknown input {shown(name)}; model '{self.name}' has {_names(self.inputs)}")
        return self._inputs[name]

    def unnamed_input(self, holds_strings: bool) -> TensorInfo:
        """The input that a v1 request means if it names none."""
        if len(required := [each for each in self.inputs if not each.optional]) != 1:
            raise BadRequest(f"model '{self.name}' has {len(required)} inputs, so the request must name them")
        return required[0]

    def add_input(self, inputs: dict[str, Array], incoming: Incoming, array: Array) -> None:
        tensor = incoming.tensor
        if tensor.name in inputs:
            raise incoming.error("is given twice")
        if tensor.quantization and incoming.datatype != tensor.datatype:
            if np.isnan(array).any():
                raise incoming.error("holds NaN, which cannot be quantised")
            array = _quantized(array, tensor.quantization)
        inputs[tensor.name] = array

    def check_together(self, inputs: Mapping[str, Array]) -> None:
        if len(inputs) < len(self.inputs):
            self.check_complete(inputs)
        if self.most_rows and len({array.shape[:1] for array in inputs.values()}) > 1:
            sizes = ", ".join(f"'{name}' has {list(array.shape[:1])}" for name, array in inputs.items())
            raise BadRequest(f"the inputs differ in their batch size: {sizes}")

    def check_complete(self, inputs: Collection[str]) -> None:
        if missing := [tensor for tensor in self.inputs if not tensor.optional and tensor.name not in inputs]:
            raise BadRequest(f"missing input {_names(missing)} of model '{self.name}'")

    def all_outputs(self, binary: bool = False) -> list[RequestedOutput]:
        return self._all_outputs[binary]

    def wanted(self, name: Any, parameters: Mapping[str, Any], binary: bool = False) -> RequestedOutput:
        if not isinstance(name, str) or name not in self._outputs:
            raise BadRequest(f"unknown output {shown(name)}; model '{self.name}' has {_names(self.outputs)}")
        tensor, classes = self._outputs[name], parameters.get("classification", 0)
        if type(classes) is not int or classes < 0:
            raise BadRequest(f"output '{name}' has classification {shown(classes)}, not a number of classes")
        if classes and tensor.datatype in ("BYTES", "BOOL"):
            raise BadRequest(f"output '{name}' is {tensor.datatype}, and classification needs numbers")
        flags = {"binary_data": binary, "dequantize": False}
        flags = {key: parameters.get(key, default) for key, default in flags.items()}
        for key, flag in flags.items():
            if not isinstance(flag, bool):
                raise BadRequest(f"output '{name}' has {key} {shown(flag)}, not true or false")
        return RequestedOutput(
            tensor, name, flags["binary_data"], classes, flags["dequantize"], self.regions.span(name, parameters)
        )


class NamedSignature(NamedTuple):
    declared: SignatureDef
    served: Signature | None
    problem: str = ""
    """Why it is not served."""


def _by_name(tensors: Sequence[TensorInfo]) -> dict[str, TensorInfo]:
    return {alias: tensor for tensor in tensors for alias in tensor.aliases} | {
        tensor.name: tensor for tensor in tensors
    }


def _names(tensors: Sequence[TensorInfo]) -> str:
    return quoted([tensor.name for tensor in tensors])


def _quantized(real: Array, quantization: Quantization) -> Array:
    limits = np.iinfo(quantization.dtype)
    with np.errstate(over="ignore"):
        steps = np.rint(real / quantization.scale).astype(np.float64) + quantization.zero_point
    return np.asarray(np.clip(steps, limits.min, limits.max), quantization.dtype)
