"""What ONNX's schemas say of one node: the dtypes of its literal operands, and the types of its results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from opweave.graph.ir import Node, Value
from opweave.graph.protos import INLINE_BYTES, node_proto, tensor_proto, type_proto, value_of_type
from opweave.graph.tensors import dtype_named, type_name
from opweave.graph.types import Array, DType

Schema = onnx.defs.OpSchema


def find_schema(node: Node, opsets: Mapping[str, int]) -> Schema | None:
    version = opsets.get(node.domain, 1)
    known = onnx.defs.has(node.op, version, node.domain)
    return onnx.defs.get_schema(node.op, version, node.domain) if known else None


def typed_attributes(schema: Schema, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes with floats where the schema wants them, since an attribute is written by its Python type."""
    typed, formal = dict(attributes), schema.attributes if attributes else {}
    for name, value in attributes.items():
        kind = formal[name].type if name in formal else None
        if kind == Schema.AttrType.FLOAT:
            typed[name] = float(value)
        elif kind in (Schema.AttrType.FLOATS, Schema.AttrType.STRINGS) and not len(value):
            del typed[name]
        elif kind == Schema.AttrType.FLOATS:
            typed[name] = list(map(float, value))
    return typed


def formals(parameters: Sequence[Schema.FormalParameter], count: int) -> list[Schema.FormalParameter]:
    """The schema's parameter for each of `count` inputs or outputs. A variadic one, which is last, repeats."""
    if count > len(parameters) and (not parameters or parameters[-1].option != Schema.FormalParameterOption.Variadic):
        raise TypeError(f"it has {count} inputs or outputs where ONNX allows {len(parameters)}")
    return [parameters[min(index, len(parameters) - 1)] for index in range(count)]


def literal_dtype(schema: Schema, operands: Sequence[Any], index: int) -> DType | None:
    """The dtype that a Python number or list must have as operand `index`, if the schema ties it down."""
    parameters = formals(schema.inputs, len(operands))
    for parameter, operand in zip(parameters, operands, strict=True):
        if isinstance(operand, Value) and parameter.type_str == parameters[index].type_str:
            return operand.dtype
    allowed = parameters[index].types
    return dtype_named(next(iter(allowed))) if len(allowed) == 1 else None


def literal_array(literal: Any, dtype: DType | None) -> Array:
    given = np.asarray(literal)
    if dtype is None:
        dtype = np.dtype(np.float32 if given.dtype.kind == "f" else object if given.dtype.kind == "U" else given.dtype)
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
    if dtype.kind in "iu" and not (array == given).all():
        raise ValueError(f"{literal} is not a value of type {dtype}")
    return array


def refused_types(schema: Schema, node: Node) -> dict[str, DType]:
    """The type variables that the node binds to a dtype that the schema does not list."""
    return {
        parameter.type_str: value.dtype
        for parameter, value in zip(formals(schema.inputs, len(node.inputs)), node.inputs, strict=True)
        if value and value.dtype is not None and type_name(value.dtype) not in parameter.types
    }


def infer(schema: Schema, node: Node, opsets: Mapping[str, int]) -> list[Value]:
    """The node's results.

    Sources allow types that ONNX does not, such as an integer convolution. Those are inferred as if they were
    float32, and `compiler.legalize` later finds them a way to run.
    """
    refused = {name: dtype for name, dtype in refused_types(schema, node).items() if dtype.kind != "O"}
    types, data = {}, {}
    for index, parameter in enumerate(formals(schema.inputs, len(node.inputs))):
        value = node.inputs[index]
        if value is None:
            continue
        if parameter.type_str in refused and "tensor(float)" in parameter.types:
            if value.dtype != refused[parameter.type_str]:
                raise TypeError(f"its inputs mix {value.dtype} and {refused[parameter.type_str]}")
            value = Value(np.dtype(np.float32), value.shape)
        types[f"i{index}"] = type_proto(value)
        if value.const is not None and value.const.nbytes <= INLINE_BYTES:
            data[f"i{index}"] = tensor_proto(value.const)
    inputs = [f"i{index}" if value else "" for index, value in enumerate(node.inputs)]
    outputs = [f"o{index}" if value else "" for index, value in enumerate(node.outputs)]
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    proto = node_proto(node, inputs, outputs)
    inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=imports)
    results = [value_of_type(inferred.get(name, onnx.TypeProto())) for name in outputs]
    for parameter, result in zip(formals(schema.outputs, len(results)), results, strict=True):
        result.dtype = refused.get(parameter.type_str, result.dtype)
        if result.shape and any(isinstance(dim, int) and dim < 0 for dim in result.shape):
            raise ValueError(f"its result would be {result}")
    return results
