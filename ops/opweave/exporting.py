"""Writes a model as plain ONNX."""

from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from opweave import formats
from opweave.errors import ModelError
from opweave.graph.ir import Node, Value
from opweave.graph.protos import model_proto
from opweave.graph.types import Array, TensorSpec
from opweave.loading.lowering import Lowered, read_and_lower
from opweave.rewrites.passes import Target

# Protobuf's limit is 2 GiB, which leaves room for the graph.
_MOST_INLINE_BYTES = 1_900_000_000


def convert(path: Path, target: Path, selection: formats.Selection) -> None:
    """Save a model that onnxruntime alone can run. Weights that do not fit the file go beside it, in NAME.data."""
    file = formats.find_model_file(path)
    lowered = read_and_lower(file, formats.identify(file), selection, Target())
    if kernels := dict.fromkeys(node.label for node in lowered.graph.walk() if node.kernel):
        raise ModelError(f"{file.name} cannot be plain ONNX. These only run as our kernels: {', '.join(kernels)}")
    _declare_outputs(lowered)
    written, weights = model_proto(lowered.graph, lowered.opsets)
    model = onnx.load_from_string(written.SerializeToString())
    model.ir_version = max(model.ir_version, helper.find_min_ir_version_for(model.opset_import[:1]))
    for spec in (*lowered.report.inputs, *lowered.report.outputs):
        _annotate(model.graph, spec)
    _store(model.graph, weights, target.with_name(f"{target.name}.data"))
    onnx.save(model, target)


def _declare_outputs(lowered: Lowered) -> None:
    graph = lowered.graph
    for index, (spec, value) in enumerate(zip(lowered.report.outputs, graph.outputs, strict=True)):
        if value.name != spec.name:
            graph.outputs[index] = Value(value.dtype, name=spec.name, container=value.container)
            graph.nodes.append(Node("", "Identity", [value], [graph.outputs[index]]))
        graph.outputs[index].shape = spec.dims


def _annotate(graph: onnx.GraphProto, spec: TensorSpec) -> None:
    if spec.quantization:
        annotation = graph.quantization_annotation.add(tensor_name=spec.name)
        for key, array in (
            ("SCALE_TENSOR", spec.quantization.scale),
            ("ZERO_POINT_TENSOR", spec.quantization.zero_point),
        ):
            graph.initializer.append(numpy_helper.from_array(array, f"{spec.name} {key}"))
            annotation.quant_parameter_tensor_names.add(key=key, value=f"{spec.name} {key}")


def _store(graph: onnx.GraphProto, weights: dict[str, Array], data_file: Path) -> None:
    tensors = [tensor for tensor in graph.initializer if tensor.name in weights]
    if sum(array.nbytes for array in weights.values()) <= _MOST_INLINE_BYTES:
        for tensor in tensors:
            tensor.CopyFrom(numpy_helper.from_array(weights[tensor.name], tensor.name))
        return
    # The weights may be mapped from the very file that is being replaced.
    partial = data_file.with_name(f"{data_file.name}.partial")
    with partial.open("wb") as data:
        for tensor in tensors:
            del tensor.external_data[:]
            place = {"location": data_file.name, "offset": data.tell(), "length": weights[tensor.name].nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            weights[tensor.name].tofile(data)
    partial.replace(data_file)
