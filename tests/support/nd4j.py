"""Runs one libnd4j op, and writes small SameDiff files."""

import flatbuffers
import numpy as np

import opweave
from tests.support.models import save_one_op

CODES = {"bool": 1, "float32": 5, "float64": 6, "int32": 9, "int64": 10}


def load_op(folder, op, *inputs, outputs=1, **attributes):
    """A function from the op's inputs, which all arrive at run time, to its results."""
    file, arrays = folder / "op.onnx", list(map(np.asarray, inputs))
    save_one_op(file, "nd4j", op, attributes, arrays, ["float32"] * outputs, fed=len(arrays))
    model = opweave.load(file, threads=1)
    return lambda *given: list(model.run({f"x{i}": np.asarray(x) for i, x in enumerate(given)}).values())


def run_op(folder, op, *inputs, **options):
    return load_op(folder, op, *inputs, **options)(*inputs)


def _written(builder, item):
    """A dict is a table by slot, a tuple in it a scalar with its kind, and a list a vector of tables."""
    if isinstance(item, str):
        return builder.CreateString(item)
    if isinstance(item, np.ndarray):
        return builder.CreateNumpyVector(item)
    if isinstance(item, list):
        offsets = [_written(builder, each) for each in item]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    fields = {k: v if isinstance(v, tuple) else ("UOffsetTRelative", _written(builder, v)) for k, v in item.items()}
    builder.StartObject(24)
    for slot, (kind, value) in fields.items():
        getattr(builder, f"Prepend{kind}Slot")(slot, value, 0)
    return builder.EndObject()


def _stored(array):
    """Big-endian, and in Fortran order."""
    layout = [array.ndim, *array.shape, *np.cumprod([1, *array.shape])[:-1], 0, 1, ord("f")]
    content = np.frombuffer(array.astype(array.dtype.newbyteorder(">")).tobytes("F"), np.uint8)
    return {0: np.array(layout, np.int64), 1: content, 2: ("Int8", CODES[array.dtype.name]), 3: ("Int8", 1)}


def node(name, op, *inputs, outputs=1, iargs=(), targs=(), bargs=(), axes=(), scalar=None):
    """`op` is a custom op's name, or a legacy op's type and number."""
    kind, number = (21, 0) if isinstance(op, str) else op
    table = {1: name, 2: ("Int8", kind), 3: ("Int64", number), 16: str(op), 11: np.array(axes, np.int32)}
    table |= {8: np.array(targs, np.float64), 9: np.array(iargs, np.int64), 10: np.array(bargs, np.uint8)}
    return name, inputs, outputs, table | ({} if scalar is None else {18: _stored(np.asarray(scalar))})


def save_samediff(file, placeholders, constants, *nodes):
    """A placeholder has the type and shape of its array, with a free first axis. Nodes are saved in reverse."""
    makers = [*((name, 1) for name in (*placeholders, *constants)), *((name, count) for name, _, count, _ in nodes)]
    ids = {
        name + f":{index}" * bool(index): {0: ("Int32", number), 1: ("Int32", index)}
        for number, (name, count) in enumerate(makers, 1)
        for index in range(count)
    }
    variables = {name: {0: pair, 1: name, 6: ("Int8", 2)} for name, pair in ids.items()}
    for name, x in placeholders.items():
        shape = np.array([-1, *x.shape[1:]][: x.ndim], np.int64)
        variables[name] |= {2: ("Int8", CODES[x.dtype.name]), 3: shape, 6: ("Int8", 3)}
    for name, x in constants.items():
        variables[name] |= {4: _stored(np.asarray(x)), 6: ("Int8", 1)}
    tables = [table | {0: ids[name][0], 6: [ids[x] for x in inputs]} for name, inputs, _, table in nodes]
    builder = flatbuffers.Builder()
    builder.Finish(_written(builder, {1: list(variables.values()), 2: tables[::-1]}))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(builder.Output())
    return file
