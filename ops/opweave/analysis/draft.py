"""Edits what a session will be made from. This works on the outline, so it needs no `onnx` package."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opweave.graph.types import Array
from opweave.runtime.outline import Outline, OutlineContent, OutlineModel, all_nodes
from opweave.runtime.session import Source

CODES = {"float32": 1, "uint8": 2, "int8": 3, "int64": 7}
_READABLE = {CODES[name]: np.dtype(name) for name in ("float32", "int64")}
_INT, _INTS, _EXTERNAL = 2, 7, 1
# Smaller constants may be shapes or axes, which onnxruntime must be able to read while it checks the graph.
_INLINE_BYTES = 1024


def op_of(node: Outline) -> str:
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")


def integer(node: Outline, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


class Draft:
    """The top level of a model. Nodes may be added in any order, since onnxruntime sorts them."""

    def __init__(self, source: Source) -> None:
        self.source, self.model, self.graph = source, source.model, source.model.graph
        self.opset = max((entry.version for entry in self.model.opset_import if not entry.domain), default=0)
        self._arrays = dict(source.constants)
        self.tensors = {tensor.name: tensor for tensor in self.graph.initializer}
        """The constants. A weight that is also an input is none, since a run may replace it."""
        for info in self.graph.input:
            self.tensors.pop(info.name, None)
        for node in self.graph.node:
            if op_of(node) == "Constant" and node.attribute and node.attribute[0].HasField("t") and node.output:
                self.tensors[node.output[0]] = node.attribute[0].t
        self._made = 0

    def array(self, name: str) -> Array | None:
        """The numbers of a float32 or int64 constant. None for any other, and for one that is damaged."""
        if name in self._arrays:
            return self._arrays[name]
        tensor = self.tensors.get(name)
        if tensor is None or (dtype := _READABLE.get(tensor.data_type)) is None:
            return None
        try:
            if place := {entry.key: entry.value for entry in tensor.external_data}:
                file, offset = self.source.external_files[place["location"]], int(place.get("offset", 0))
                flat: Array = np.memmap(file, dtype, "r", offset, math.prod(tensor.dims))
            else:
                content = OutlineContent.FromString(tensor.SerializeToString())
                listed = content.float_data or content.int64_data
                flat = np.array(listed, dtype) if listed else np.frombuffer(content.raw_data, dtype)
            return flat.reshape(tensor.dims)
        except (KeyError, ValueError, OverflowError):
            return None

    def axes(self, node: Outline, position: int = 1) -> list[int] | None:
        """An op's axes, which older opsets give as an attribute. None if they are absent or not constant."""
        for attribute in node.attribute:
            if attribute.name == "axes":
                return list(attribute.ints)
        array = self.array(node.input[position]) if len(node.input) > position else None
        return None if array is None else list(map(int, array.flat))

    def fresh(self, hint: str) -> str:
        self._made += 1
        return f"opweave/{hint}/{self._made}"

    def constant(self, values: Any, dtype: str = "int64", name: str = "") -> str:
        array = np.asarray(values, dtype)
        tensor = self.graph.initializer.add(name=name or self.fresh("constant"), data_type=CODES[dtype])
        tensor.dims.extend(array.shape)
        if array.nbytes > _INLINE_BYTES:
            self._keep_outside(tensor, array)
        else:
            tensor.MergeFromString(OutlineContent(raw_data=array.tobytes()).SerializeToString())
        self.tensors[tensor.name] = tensor
        return str(tensor.name)

    def add(self, op: str, *inputs: str, output: str = "", **attributes: int | Sequence[int]) -> str:
        domain, _, op_type = op.rpartition(".")
        if domain and all(entry.domain != domain for entry in self.model.opset_import):
            self.model.opset_import.add(domain=domain, version=1)
        output = output or self.fresh(op_type)
        node = self.graph.node.add(op_type=op_type, domain=domain, input=inputs, output=[output])
        for name, value in attributes.items():
            if isinstance(value, int):
                node.attribute.add(name=name, type=_INT, i=value)
            else:
                node.attribute.add(name=name, type=_INTS, ints=value)
        return output

    def edited(self) -> Source:
        """The edited model. Its weights lie beside it, as onnxruntime's binding holds on to a model's bytes."""
        self._prune()
        for tensor in self.graph.initializer:
            inline = tensor.name in self.tensors and not tensor.external_data
            if inline and tensor.ByteSize() > 2 * _INLINE_BYTES and (array := self.array(tensor.name)) is not None:
                tensor.DiscardUnknownFields()
                self._keep_outside(tensor, array)
        kept = {tensor.name for tensor in self.graph.initializer}
        arrays = {name: array for name, array in self._arrays.items() if name in kept}
        # A new message, since protobuf only frees memory together with the message that it was parsed into.
        model = OutlineModel.FromString(self.model.SerializeToString())
        return replace(self.source, model=model, file=None, constants=arrays)

    def _keep_outside(self, tensor: Outline, array: Array) -> None:
        self._arrays[tensor.name] = array
        tensor.data_location = _EXTERNAL
        tensor.external_data.add(key="location", value="memory")

    def _prune(self) -> None:
        makers = {name: node for node in self.graph.node for name in node.output if name}
        waiting, needed = [info.name for info in (*self.graph.input, *self.graph.output)], set()
        while waiting:
            if (name := waiting.pop()) and name not in needed:
                needed.add(name)
                for node in all_nodes([makers[name]] if name in makers else []):
                    waiting += [*node.input, *(info.name for body in node.attribute for info in body.g.output)]
        for index in reversed(range(len(self.graph.node))):
            if needed.isdisjoint(self.graph.node[index].output):
                del self.graph.node[index]
        for items in self.graph.initializer, self.graph.value_info:
            for index in reversed(range(len(items))):
                if items[index].name not in needed:
                    del items[index]
