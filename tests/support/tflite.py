"""Writes small TFLite and Circle files, through the classes that are generated from Circle's schema."""

import struct
from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from circle_schema import circle

_OPTION_TABLES = {
    "Pool2D": "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
    "Reducer": "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL",
    "DepthwiseConv2D": "DEPTHWISE_CONV_2D",
    "Conv3D": "CONV_3D_TRANSPOSE",
    "SequenceRNN": "UNIDIRECTIONAL_SEQUENCE_RNN",
    "L2Norm": "L2_NORMALIZATION",
    "Random": "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL",
}
_TABLE_OF = {name: table for table, names in _OPTION_TABLES.items() for name in names.split()}


@dataclass(eq=False)
class Tensor:
    dtype: object = np.float32
    shape: tuple = ()
    """A size of -1 is free."""
    data: object = None
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    name: str = ""
    fields: dict = field(default_factory=dict)
    """Further fields of the schema's Tensor."""


@dataclass
class Op:
    name: str
    inputs: list
    outputs: list
    options: dict = field(default_factory=dict)
    custom_options: bytes = b""
    intermediates: list = field(default_factory=list)


@dataclass
class Subgraph:
    inputs: list
    outputs: list
    ops: list


def const(data, dtype=None, **more):
    data = np.asarray(data, dtype or getattr(data, "dtype", np.int32))
    return Tensor(data.dtype, data.shape, data, **more)


def table(kind, **fields):
    made = getattr(getattr(circle, kind), kind + "T")()
    for name, value in fields.items():
        assert hasattr(made, name), f"{kind} has no field {name}"
        setattr(made, name, value)
    return made


def type_code(dtype):
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name.replace("object", "string")
    return getattr(circle.TensorType.TensorType, name.upper())


def model_bytes(*subgraphs, identifier=b"TFL3", signatures=(), metadata=None, old_codes=False):
    """`signatures` are (key, subgraph, inputs by alias, outputs by alias)."""
    model = table("Model", version=3, buffers=[table("Buffer")], operatorCodes=[], subgraphs=[], signatureDefs=[])
    numbered = [_add_subgraph(model, subgraph, old_codes) for subgraph in subgraphs]
    for key, index, *sides in signatures:
        ins, outs = (
            [table("TensorMap", name=alias, tensorIndex=numbered[index][tensor]) for alias, tensor in side.items()]
            for side in sides
        )
        model.signatureDefs.append(
            table("SignatureDef", signatureKey=key, subgraphIndex=index, inputs=ins, outputs=outs)
        )
    if metadata:
        model.metadata = [table("Metadata", name="TFLITE_METADATA", buffer=_add_buffer(model, metadata))]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), identifier)
    return bytes(builder.Output())


def save(file, *subgraphs, **options):
    file.write_bytes(model_bytes(*subgraphs, identifier=b"CIR0" if file.suffix == ".circle" else b"TFL3", **options))
    return file


def _add_subgraph(model, subgraph, old_codes):
    used = [
        *subgraph.inputs,
        *(t for op in subgraph.ops for t in (*op.inputs, *op.outputs, *op.intermediates)),
        *subgraph.outputs,
    ]
    numbers = {tensor: index for index, tensor in enumerate(dict.fromkeys(filter(None, used)))}

    def indices(tensors):
        return [numbers.get(tensor, -1) for tensor in tensors]

    operators = []
    for op in subgraph.ops:
        code = getattr(circle.BuiltinOperator.BuiltinOperator, op.name, None)
        custom, code = (op.name, 32) if code is None else (None, code)
        codes = {"deprecatedBuiltinCode": min(code, 127), "builtinCode": 0 if old_codes else code}
        model.operatorCodes.append(
            table("OperatorCode", customCode=custom, version=1 + op.name.startswith("BROADCAST_TO"), **codes)
        )
        edges = {"inputs": indices(op.inputs), "outputs": indices(op.outputs)}
        edges["intermediates"] = indices(op.intermediates) or None
        operators.append(table("Operator", opcodeIndex=len(model.operatorCodes) - 1, **edges, **_options(op)))
    tensors = [_tensor(model, tensor) for tensor in numbers]
    edges = {"inputs": indices(subgraph.inputs), "outputs": indices(subgraph.outputs)}
    model.subgraphs.append(table("SubGraph", tensors=tensors, operators=operators, **edges))
    return numbers


def _options(op):
    wanted = (_TABLE_OF.get(op.name, op.name).replace("_", "") + "Options").lower()
    for suffix, union in ("", circle.BuiltinOptions.BuiltinOptions), ("2", circle.BuiltinOptions2.BuiltinOptions2):
        for kind, tag in vars(union).items():
            if kind.lower() == wanted:
                return {f"builtinOptions{suffix}Type": tag, f"builtinOptions{suffix}": table(kind, **op.options)}
    assert not op.options, f"{op.name} has no options"
    return {"customOptions": list(op.custom_options) or None}


def _tensor(model, tensor):
    made = table("Tensor", name=tensor.name, type=type_code(tensor.dtype), **tensor.fields)
    made.shape = [1 if size < 0 else size for size in tensor.shape]
    made.shapeSignature = list(tensor.shape) if -1 in tensor.shape else None
    if tensor.data is not None:
        made.buffer = _add_buffer(model, _stored(tensor.data))
    if tensor.scale is not None:
        scale, zero_point = (np.ravel(a).tolist() for a in np.broadcast_arrays(tensor.scale, tensor.zero_point))
        made.quantization = table(
            "QuantizationParameters", scale=scale, zeroPoint=zero_point, quantizedDimension=tensor.axis
        )
    return made


def _stored(data):
    if data.dtype != object:
        return data.tobytes()
    items = [item.encode() for item in data.flat]
    offsets = np.cumsum([4 * (len(items) + 2), *map(len, items)])
    return struct.pack(f"<{len(items) + 2}i", len(items), *offsets) + b"".join(items)


def _add_buffer(model, content):
    model.buffers.append(table("Buffer", data=np.frombuffer(content, np.uint8)))
    return len(model.buffers) - 1
