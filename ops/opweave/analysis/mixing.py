"""Finds an op that is known to make one row's answer depend on the others.

Trial data can miss such an op, as when it only feeds a threshold. Finding none proves nothing.
"""

from typing import Any

import numpy as np

from opweave.graph.ir import Graph, Node, Value

# Each picks one scale, or one random stream, for the whole tensor.
_ALWAYS_MIX = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "Bernoulli", "Multinomial"}
_ALWAYS_MIX |= {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
# After these, the first axis may be another than it was.
_MOVE_AXES = {"Expand", "Einsum", "LSTM", "GRU", "RNN", "GatherND", "ScatterND", "ScatterElements", "NonZero", "OneHot"}
_ADD_AXES = {"STFT", "StringSplit", "Col2Im", "AffineGrid", "ImageDecoder", "ConcatFromSequence"}
_TO_THE_END = np.iinfo(np.int32).max


def find_mixer(graph: Graph) -> str | None:
    from_inputs, from_data = set(graph.inputs), set(graph.inputs)
    # The values whose first axis counts rows, with their ranks where those are known.
    by_rows = {value: _rank(value) for value in graph.inputs}
    for node in graph.walk():
        if (node.kernel and node.kernel.mixes_rows) or node.op in _ALWAYS_MIX or node.attributes.get("training_mode"):
            return node.label
        if not (node.bodies or any(value in from_inputs for value in node.inputs)):
            continue
        made = [*node.results, *(value for body in node.bodies.values() for value in body.inputs)]
        from_inputs.update(made)
        data = [value for value in node.inputs if value in from_data]
        if not node.bodies and (not data or node.op in ("Shape", "Size")):
            continue
        from_data.update(made)
        if node.kernel or node.bodies:
            continue
        first = node.inputs[0]
        if first in from_data and _reduces_all(node):
            return node.label
        if first in by_rows and _crosses_rows(node, by_rows[first], from_inputs):
            return node.label
        if all(value in by_rows for value in data) and _keeps_rows_first(node, by_rows):
            rank = _rank_of_result(node, [by_rows.get(value, _rank(value)) for value in node.inputs if value])
            by_rows.update({value: _rank(value) or rank for value in node.results})
    return None


def _rank(value: Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def _listed(node: Node, index: int, name: str, default: Any = ()) -> Any:
    """Integers that are an input in new opsets and an attribute in old ones. None if they come at run time."""
    given = node.inputs[index] if index < len(node.inputs) else None
    return node.attributes.get(name, default) if given is None else given.const


def _has_first(axes: Any, rank: int | None) -> bool:
    return axes is not None and any(axis in (0, rank and -rank) for axis in np.ravel(axes).tolist())


def _reduces_all(node: Node) -> bool:
    axes = _listed(node, 1, "axes") if node.op.startswith("Reduce") else None
    return axes is not None and not np.size(axes) and not node.attributes.get("noop_with_empty_axes")


def _crosses_rows(node: Node, rank: int | None, from_inputs: set[Value]) -> bool:
    if node.op.startswith("Reduce"):
        return _has_first(_listed(node, 1, "axes"), rank)
    if node.op == "Gather":
        return _has_first(node.attributes.get("axis", 0), rank) and from_inputs.isdisjoint(node.inputs[1:])
    # A slice of the only row may yet be widened to all rows.
    if node.op != "Slice" or (node.inputs[0] and (node.inputs[0].shape or ())[:1] == (1,)):
        return False
    starts, ends = _listed(node, 1, "starts"), _listed(node, 2, "ends")
    if starts is None or ends is None or (axes := _listed(node, 3, "axes", range(np.size(starts)))) is None:
        return False
    spans = zip(*map(np.ravel, (axes, starts, ends)), strict=False)
    return any(_has_first(axis, rank) and (start != 0 or end < _TO_THE_END) for axis, start, end in spans)


def _keeps_rows_first(node: Node, by_rows: dict[Value, int | None]) -> bool:
    leads = node.inputs[0] in by_rows
    match node.op:
        case "Gather":
            return bool(node.attributes.get("axis", 0) > 0 if leads else node.attributes.get("axis", 0) == 0)
        case "MatMul" | "Gemm":
            return leads and not node.attributes.get("transA")
        case "Transpose":
            return list(np.ravel(node.attributes.get("perm", ()))[:1]) == [0]
        case "Flatten":
            return bool(node.attributes.get("axis", 1) > 0)
        case "Reshape":
            target = _listed(node, 1, "shape")
            return target is not None and list(np.ravel(target)[:1]) in ([0], [-1])
        case "Squeeze" | "Unsqueeze":
            axes = _listed(node, 1, "axes")
            return axes is not None and bool(np.size(axes)) and all(axis > 0 or axis == -1 for axis in np.ravel(axes))
    return node.op not in _MOVE_AXES


def _rank_of_result(node: Node, ranks: list[int | None]) -> int | None:
    """For a graph whose shapes were not inferred."""
    if node.op in ("Flatten", "Gemm", "Reshape"):
        return int(np.size(_listed(node, 1, "shape"))) if node.op == "Reshape" else 2
    known = [rank for rank in ranks if rank is not None]
    if node.domain or node.op in _ADD_AXES or len(known) < len(ranks):
        return None
    if node.op == "Gather":
        return sum(known) - 1
    if node.op in ("Squeeze", "Unsqueeze") or not node.attributes.get("keepdims", 1):
        axes = _listed(node, 1, "axes", [0])
        return None if axes is None else known[0] + int(np.size(axes)) * (1 if node.op == "Unsqueeze" else -1)
    return max(known)
