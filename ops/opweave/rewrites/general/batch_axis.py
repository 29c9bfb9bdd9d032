"""Frees the first axis of a graph that was exported for one row.

Exporters write the 1 into the constants of the ops that take sizes, so those are mended too. Nothing here shows that
rows stay apart: that is for the analysis of the result.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opweave.errors import ModelError
from opweave.graph.ir import Graph, Node, Value
from opweave.graph.types import Shape, TensorSpec
from opweave.rewrites.general.shapes import inferred_shapes
from opweave.rewrites.prune import prune
from opweave.rewrites.rewriting import Editor, constant, fixed, operand

BATCH = "batch"
_OPSET_WITH_RESIZE_AXES = 18


def free_batch_axis(graph: Graph, opset: int) -> None:
    for_one_row = inferred_shapes(graph, opset)
    freed = [value for value in graph.inputs if value.shape and value.shape[0] == 1]
    # The values that hold rows, and those whose shapes may depend on the number of rows.
    with_rows, stale, editor = set(freed), set(freed), Editor()
    for node in graph.nodes:
        if not stale.isdisjoint(node.reads()):
            if node.bodies:
                raise ModelError(f"{node.label} has a body that was built for one row")
            stale.update(node.results)
            if not with_rows.isdisjoint(node.inputs) and node.op not in ("Shape", "Size"):
                with_rows.update(node.results)
            if not node.kernel and (x := node.inputs[0]) and x in with_rows:
                editor.label, y = node.label, node.results[0]
                _mend(editor, node, for_one_row[x] or x.shape, for_one_row[y] or y.shape, opset)
            for value in node.results:
                # What inference cannot work out again keeps its rank. A kernel's results are checked as it runs.
                shape = value.shape
                value.shape = shape and ((None, *shape[1:]) if node.kernel else (None,) * len(shape))
        editor.append(node)
    graph.nodes = editor.nodes
    prune(graph)
    for value in freed:
        value.shape = _for_any_rows(value.shape)
    named = {dim for value in graph.inputs for dim in value.shape or ()}
    for value, shape in inferred_shapes(graph, opset).items():
        if value in stale and shape is not None:
            value.shape = tuple(dim if isinstance(dim, int) or dim in named else None for dim in shape)


def for_any_rows(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    return [replace(spec, dims=_for_any_rows(spec.dims)) for spec in specs]


def _for_any_rows(shape: Shape | None) -> Shape | None:
    return (BATCH, *shape[1:]) if shape and shape[0] == 1 else shape


def _mend(editor: Editor, node: Node, before: Shape | None, after: Shape | None, opset: int) -> None:
    """`before` and `after` are the shapes of the node's first input and result, for one row."""
    if node.op == "Reshape" and (given := fixed(node, 1)) is not None:
        known = [size for size in after or () if isinstance(size, int)]
        sizes = known if len(known) == given.size and 0 not in known else given.ravel().tolist()
        if sizes and sizes[0] >= 1 and (-1 not in sizes or (sizes[0] == 1 and (before or ())[:1] == (1,))):
            # Without `allowzero`, a 0 copies the input's size.
            node.inputs[1], node.attributes = constant([0 if -1 in sizes else -1, *sizes[1:]], np.int64), {}
    elif not (before and before[0] == 1 and after is not None):
        return
    elif node.op == "Squeeze" and not operand(node, 1) and "axes" not in node.attributes:
        raise ModelError(f"{node.label} drops the first axis")
    elif node.op == "Resize" and np.size(sizes := fixed(node, 3)) > 1 and "axes" not in node.attributes:
        node.inputs[3] = _sizes_after_rows(editor, node, constant(sizes[1:]), opset)
    elif node.op == "Slice" and after[:1] == (1,) and (ends := fixed(node, 2)) is not None:
        axes, steps = fixed(node, 3, np.arange(len(ends))), fixed(node, 4, 1)
        if axes is not None and steps is not None:
            all_rows = (axes % len(before) == 0) & (steps == 1)
            node.inputs[2] = constant(np.where(all_rows, np.iinfo(ends.dtype).max, ends), ends.dtype)


def _sizes_after_rows(editor: Editor, resize: Node, sizes: Value, opset: int) -> Value:
    """The `sizes` of a Resize that leaves the first axis alone."""
    rank = sizes.size(0) + 1
    if opset >= _OPSET_WITH_RESIZE_AXES:
        resize.attributes = resize.attributes | {"axes": list(range(1, rank))}
        return sizes
    shape = editor.add("Shape", resize.inputs[:1], (rank,), np.int64)
    return editor.add("Concat", [editor.add("Gather", [shape, constant([0], np.int64)], (1,)), sizes], (rank,), axis=0)
