"""Infers the types, shapes and LoD levels of a program's inputs.

Paddle-Lite's `opt` drops the levels from a `.nb` file, and its old versions dropped the types too.
"""

from collections.abc import Iterator

import numpy as np

from opweave.dialects.paddle.schema import DTYPES, SCHEMAS
from opweave.formats.paddle.blocks import Uses
from opweave.formats.paddle.program import Op, Program, Variable
from opweave.graph.ir import Value

_CONVOLUTIONS = {"conv2d", "depthwise_conv2d", "conv2d_transpose"}
_COPIES = {"calib", "io_copy", "layout", "scale", "assign", "reshape", "reshape2", "unsqueeze2", "squeeze2"}
# The most LoD levels that an input of a `.nb` file takes. A request may give fewer.
_LITE_LEVELS = 2
_INTEGER_SLOTS = {
    **dict.fromkeys(("Ids", "I", "pre_ids", "ids", "Length", "RoisLod"), np.int64),
    **dict.fromkeys(("ImgSize", "OutSize", "SizeTensor", "Shape", "ShapeTensor", "ShapeTensorList", "K"), np.int32),
    **dict.fromkeys(("AxisTensor", "AxesTensor", "Offsets", "Paddings", "ExpandTimes", "Index", "RoisNum"), np.int32),
    **dict.fromkeys(("StartsTensor", "EndsTensor", "StartsTensorList", "EndsTensorList"), np.int32),
}


def _readers(program: Program, name: str, through: set[str]) -> Iterator[tuple[Op, str]]:
    """The ops that read an input, each with its slot, and those that read what the ops in `through` make of it."""
    names = {name}
    for op in (op for block in program.blocks for op in block.ops if op.type != "feed"):
        slots = [slot for slot, given in op.inputs.items() if names.intersection(given)]
        yield from ((op, slot) for slot in slots)
        names.difference_update(*op.outputs.values())
        if op.type in through and SCHEMAS[op.type].shares in slots:
            names.update(op.outputs.get("Out", ()))


def _dtype(program: Program, name: str) -> np.dtype[np.generic]:
    for op, slot in _readers(program, name, _COPIES):
        kernel = str(op.attributes.get("__@kernel_type_attr@__", "/")).split("/")[1]
        if slot in _INTEGER_SLOTS:
            return np.dtype(_INTEGER_SLOTS[slot])
        if op.type == "cast":
            return DTYPES.get(op.attributes.get("in_dtype", 5), DTYPES[5])
        if op.type.startswith("logical_"):
            return np.dtype(bool)
        if (named := kernel.partition("_to_")[0]) in ("int8", "int32", "int64"):
            return np.dtype(named)
    return np.dtype(np.float32)


def input_value(program: Program, name: str) -> Value:
    declared = program.blocks[0].variables.get(name, Variable())
    shape = None if declared.dims is None else tuple(size if size >= 0 else None for size in declared.dims)
    if not program.lite:
        return Value(declared.dtype, shape, name=name)
    readers = _readers(program, name, {"calib", "io_copy", "layout", "scale", "elementwise_sub", "elementwise_mul"})
    if any(op.type in _CONVOLUTIONS and slot == "Input" for op, slot in readers):
        # Lite takes an image of any size, whatever the model was declared with.
        shape = (None, shape[1] if shape else None, None, None)
    return Value(_dtype(program, name) if declared.dtype is None else declared.dtype, shape, name=name)


def is_token_column(program: Program, name: str, uses: Uses) -> bool:
    """Whether an input is the ids of sequences that lie end to end, and so has the shape [rows, 1]."""
    looked_up = any((op.type, slot) == ("lookup_table", "Ids") for op, slot in _readers(program, name, set()))
    return looked_up and name in uses.needed


def lod_levels(program: Program, value: Value, uses: Uses, reaches_output: bool) -> int:
    """How many LoD levels an input has. Each is a further input, of offsets."""
    declared = program.blocks[0].variables.get(value.name, Variable()).levels
    needed, taken = uses.needed.get(value.name, set()), uses.taken.get(value.name, set()) - {"concat"}
    rank = 2 if value.shape is None else value.rank
    if declared or not program.lite:
        return declared or int(bool(needed))
    if needed or (taken and rank < 4):
        return _LITE_LEVELS
    free_rows = value.shape is None or (0 < rank <= 2 and value.shape[0] is None and None not in value.shape[1:])
    return _LITE_LEVELS * (reaches_output and free_rows)
