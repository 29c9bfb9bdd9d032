"""Frees the first axis of a graph that was lowered for one row.

Exporters write the 1 into the constants of the ops that take sizes, so those are mended too. Nothing here shows that
rows stay apart: whoever asks for this has to compare the answers.
"""

from collections.abc import Mapping

import numpy as np

from opweave.errors import ModelError, one_line
from opweave.graph import inference
from opweave.graph.ir import Graph, Node, Value
from opweave.graph.protos import find_schema
from opweave.graph.types import Dim, Shape
from opweave.rewrites.general.rows import BATCH, target_for_any_rows
from opweave.rewrites.rewriting import constant, fixed, operand

# Shapes are inferred again for this many rows. The sizes that then change are those that count rows.
_ROWS = 3


def free_batch_axis(graph: Graph, opsets: Mapping[str, int]) -> None:
    for_one_row: dict[Value, Shape | None] = {}
    for value in graph.inputs:
        if value.shape and value.shape[0] == 1:
            for_one_row[value], value.shape = value.shape, (_ROWS, *value.shape[1:])
    for node in graph.nodes:
        if not any(value in for_one_row for value in node.reads()):
            continue
        if node.bodies:
            raise ModelError(f"{node.label} has a body that was built for one row")
        if not node.kernel and node.inputs[0] in for_one_row:
            _mend(node, for_one_row[node.reads()[0]])
        for value, shape in zip(node.results, _inferred(node, opsets), strict=True):
            for_one_row[value], value.shape = value.shape, shape
    for value, before in for_one_row.items():
        if before is not None:
            value.shape = tuple(map(_free, before, value.shape or (None,) * len(before)))


def _free(for_one: Dim, for_several: Dim) -> Dim:
    return for_one if for_one == for_several else BATCH if (for_one, for_several) == (1, _ROWS) else None


def _inferred(node: Node, opsets: Mapping[str, int]) -> list[Shape | None]:
    schema = None if node.kernel else find_schema(node, opsets)
    if schema is None:
        # A kernel's results are held against these when it runs.
        shapes = [value.shape for value in node.results]
        return [shape and (_ROWS if shape[0] == 1 else None, *shape[1:]) for shape in shapes]
    try:
        results = inference.infer(schema, node, opsets)
    except Exception as error:
        raise ModelError(f"{node.label} only takes one row: {one_line(error)}") from error
    return [result.shape for result, output in zip(results, node.outputs, strict=True) if output]


def _mend(node: Node, before: Shape | None) -> None:
    """`before` is the shape of the node's first input for one row."""
    made = node.results[0].shape
    if node.op == "Reshape" and (given := fixed(node, 1)) is not None:
        known = [size for size in made or () if isinstance(size, int)]
        if target := target_for_any_rows(known if len(known) == len(given) and 0 not in known else given.tolist()):
            node.inputs[1], node.attributes = constant(target, np.int64), {}
    elif not (before and made and before[0] == 1):
        return
    elif node.op == "Squeeze" and not operand(node, 1):
        raise ModelError(f"{node.label} drops the first axis")
    elif node.op == "Resize" and (sizes := fixed(node, 3)) is not None and "axes" not in node.attributes:
        node.inputs[3] = constant(sizes[1:])
        node.attributes = node.attributes | {"axes": list(range(1, len(sizes)))}
    elif node.op == "Slice" and made[0] == 1 and (ends := fixed(node, 2)) is not None:
        axes, steps = fixed(node, 3, np.arange(len(ends))), fixed(node, 4, 1)
        if axes is not None and steps is not None:
            all_rows = (axes % len(before) == 0) & (steps == 1)
            node.inputs[2] = constant(np.where(all_rows, np.iinfo(ends.dtype).max, ends), ends.dtype)
