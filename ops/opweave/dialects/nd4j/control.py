"""SameDiff's control flow and tensor arrays.

A tensor array has a handle, which is only a token here, and a flow, which here is the list itself.
"""

import numpy as np

from opweave.builder.op import op
from opweave.dialects.nd4j.arguments import Args, nd4j
from opweave.families import flow
from opweave.graph.ir import Value

nd4j.lowerings({"If": flow.choose, "While": flow.repeat})


@nd4j.lowering
def create_list(size: Value | None = None, *, args: Args) -> list[Value]:
    return [args.constant(True), flow.reserve(args.size(size, 0, 0), args.constant([0]), args.dtype(np.float32))]


@nd4j.lowering
def write_list(handle: Value, index: Value, item: Value, items: Value, *, args: Args) -> Value:
    return flow.write(items, index, item, grow=True)


@nd4j.lowering
def read_list(handle: Value, index: Value, items: Value, *, args: Args) -> Value:
    return flow.read(items, index)


@nd4j.lowering
def size_list(handle: Value, items: Value, *, args: Args) -> Value:
    return op.SequenceLength(items)


@nd4j.lowering
def gather_list(handle: Value, indices: Value, items: Value, *, args: Args) -> Value:
    return flow.gather(items, indices)


@nd4j.lowering
def scatter_list(handle: Value, indices: Value, rows: Value, items: Value, *, args: Args) -> Value:
    return flow.scatter(items, indices, rows, grow=True)


@nd4j.lowering
def split_list(handle: Value, x: Value, lengths: Value, items: Value, *, args: Args) -> Value:
    return flow.split(x, lengths)
