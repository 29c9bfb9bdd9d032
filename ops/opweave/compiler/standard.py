"""Carries the nodes that onnxruntime already knows into the lowered graph, at that graph's opset."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import load_from_string, version_converter

from opweave.builder import control
from opweave.builder.builder import OPSET, Builder
from opweave.builder.op import cast, op
from opweave.graph.inference import find_schema
from opweave.graph.ir import Node, Value
from opweave.graph.protos import attribute_value, lone_node_graph, model_proto, tensor_array


@cache
def _runtime_schemas() -> dict[tuple[str, str], int]:
    """The newest version of every op that onnxruntime has a schema for."""
    schemas = sorted(ort.capi.onnxruntime_pybind11_state.get_all_operator_schema(), key=lambda s: s.since_version)
    return {(schema.domain, schema.name): schema.since_version for schema in schemas}


def runtime_knows(domain: str, name: str) -> bool:
    return (domain, name) in _runtime_schemas()


def lowered_opsets(declared: Mapping[str, int]) -> dict[str, int]:
    """The opsets to build at: the file's, but no older than lowerings need and no newer than onnxruntime takes."""
    version = declared.get("", OPSET)
    if version > OPSET:
        version = min(version, max(since for (domain, _), since in _runtime_schemas().items() if not domain))
    return {**declared, "": max(version, OPSET)}


class StandardOps:
    """Builds the standard ONNX nodes of a source graph, converting those of an older or newer opset."""

    def __init__(self, builder: Builder, declared_opsets: Mapping[str, int]) -> None:
        self._builder, self._opsets = builder, {"": OPSET, **declared_opsets}

    def build(self, source: Node, inputs: list[Value | None], attributes: dict[str, Any]) -> Sequence[Value | None]:
        if source.bodies:
            return self._with_bodies(source, inputs, attributes)
        node = Node(source.domain, source.op, inputs, [value and Value() for value in source.outputs], attributes)
        if node.qualified_op in ("Div", "Mod") and (safe := _division_that_cannot_trap(node)):
            return [safe]
        written, current = find_schema(node, self._opsets), find_schema(node, self._builder.opsets)
        if written and (current is None or written.since_version != current.since_version):
            return self._converted(node)
        return self._builder.infer_and_append(node).outputs

    def _converted(self, node: Node) -> Sequence[Value | None]:
        """The node through onnx's version converter.

        Each node is converted alone, because in a whole file the converter cannot infer types past a source op.
        """
        builder, graph = self._builder, lone_node_graph(node, keep_shapes=True)
        values = dict(zip((value.name for value in graph.inputs), node.reads(), strict=True))
        model = load_from_string(model_proto(graph, self._opsets)[0].SerializeToString())
        converted = version_converter.convert_version(model, builder.opsets[""]).graph
        values.update((tensor.name, builder.constant(tensor_array(tensor))) for tensor in converted.initializer)
        for proto in converted.node:
            attributes = {a.name: attribute_value(a) for a in proto.attribute}
            if proto.op_type == "Constant":
                values[proto.output[0]] = builder.constant(attributes["value"])
                continue
            inputs = [values.get(name) for name in proto.input]
            outputs = [Value() if name else None for name in proto.output]
            new = self._mended(Node("", proto.op_type, inputs, outputs, attributes))
            results = builder.infer_and_append(new).outputs
            values.update((name, value) for name, value in zip(proto.output, results, strict=True) if value)
        return [value and values[value.name] for value in graph.nodes[0].outputs]

    def _mended(self, node: Node) -> Node:
        """What the converter gets wrong on the way from opset 10 to 11."""
        x = node.inputs[0] if node.inputs else None
        if self._opsets[""] >= 11 or x is None:
            return node
        if first := {"Clip": 1, "Pad": 2}.get(node.op):
            # Attributes that became inputs are made float32, whatever the tensor's type.
            node.inputs[first:] = [value and cast(value, x.dtype) for value in node.inputs[first:]]
        if node.op == "Resize" and node.attributes.get("mode", "nearest") == "nearest":
            # The old op rounds down on the axes that grow, and up on those that shrink.
            scales = node.inputs[2]
            shrunk = op.Resize(x, None, op.Min(scales, 1), **node.attributes | {"nearest_mode": "ceil"})
            node.inputs, node.attributes["nearest_mode"] = [shrunk, None, op.Max(scales, 1)], "floor"
        return node

    def _with_bodies(self, source: Node, inputs: list[Value | None], attributes: dict[str, Any]) -> list[Value]:
        builder, present = self._builder, [value for value in inputs if value]
        if source.qualified_op == "If":
            return control.branch(present[0], **attributes)
        if source.qualified_op == "Loop":
            trips, condition, *initial = [*inputs, None][: max(2, len(inputs))]
            return control.loop(builder, trips, condition, [value for value in initial if value], **attributes)
        if source.qualified_op == "Scan":
            return self._scan(present, attributes)
        for name, body in source.bodies.items():
            attributes[name] = control.trace(builder, attributes[name], body.inputs)
        outputs = [value and builder.value(value) for value in source.outputs]
        return builder.append(Node(source.domain, source.op, inputs, outputs, attributes)).results

    def _scan(self, inputs: list[Value], attributes: dict[str, Any]) -> list[Value]:
        if self._opsets[""] < 9:
            raise ValueError("the Scan of opset 8 cannot be mixed with other ops; save the model at a newer opset")
        count = attributes["num_scan_inputs"]
        state = inputs[:-count]
        axes = attributes.get("scan_input_axes", [0] * count)
        body = control.trace(self._builder, attributes["body"], [*state, *map(_sliced, inputs[-count:], axes)])
        scanned = body.outputs[len(state) :]
        stacked = map(control.stacked, scanned, attributes.get("scan_output_axes", [0] * len(scanned)))
        outputs = [self._builder.value(value) for value in (*state, *stacked)]
        return self._builder.append(Node("", "Scan", [*inputs], [*outputs], attributes | {"body": body})).results


def _division_that_cannot_trap(node: Node) -> Value | None:
    """Dividing the lowest integer by -1 traps and ends the process, so a divisor of -1 becomes 1 and a negation."""
    a, b = node.inputs
    if b is None or b.dtype not in (np.int32, np.int64) or (b.const is not None and (b.const != -1).all()):
        return None
    sign = 1 - 2 * cast(op.Equal(b, -1), b.dtype)
    return a / (b * sign) * sign if node.op == "Div" else op.Mod(a, b * sign, **node.attributes)


def _sliced(value: Value, axis: int) -> Value:
    shape = value.shape and tuple(dim for index, dim in enumerate(value.shape) if index != value.axis(axis))
    return Value(value.dtype, shape, quantization=value.quantization)
