"""Holds what the proof says of each value of a graph against onnxruntime, batched and alone."""

import math

import numpy as np
import onnx
import onnxruntime as ort

from opweave.analysis.dtypes import infer_dtypes
from opweave.analysis.effects import Facts, Items
from opweave.analysis.flow import Stop
from opweave.analysis.shapes import extend
from opweave.analysis.symbols import count_in
from opweave.formats import Selection, onnx_file
from tests.support.models import parse


class Probe:
    """A model that answers with every value of its graph, and that graph."""

    def __init__(self, folder, text, opset=21, **weights):
        self.opset, proto = opset, parse(text, opset, **weights)
        del proto.graph.output[:]
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for node in proto.graph.node for name in node.output)
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = ort.InferenceSession(proto.SerializeToString(), options)
        (file := folder / f"{id(self)}.onnx").write_bytes(proto.SerializeToString())
        self.graph = onnx_file.read(file, Selection()).graph
        infer_dtypes(self.graph)
        file.unlink()

    def facts(self, shapes):
        facts = Facts(self.opset)
        facts.shapes.update((value, shapes[value.name]) for value in self.graph.inputs)
        return extend(facts, self.graph)

    def run(self, feeds):
        """Each value's array, or None if the run fails."""
        try:
            return dict(zip(self.graph.outputs, self._session.run(None, feeds), strict=True))
        except Exception:
            return None


def assert_shapes(facts, answers, sizes):
    """Every inferred size is the real one. `sizes` has those of the inputs' symbols, and gains the others'."""
    for value, array in answers.items():
        if (shape := facts.shape(value)) is None or isinstance(facts.content(value), Items):
            continue
        assert len(shape) == array.ndim, value.name
        for size, real in zip(shape, array.shape, strict=True):
            known = number(size, sizes)
            assert real == (sizes.setdefault(size, real) if known is None else known), f"{value.name} {shape}"
        if isinstance(entries := facts.content(value), np.ndarray):
            for size, real in zip(entries.flat, array.flat, strict=True):
                assert number(size, sizes) in (None, real), value.name


def number(size, sizes):
    if isinstance(size, int) or size in sizes:
        return sizes.get(size, size)
    combine = {"*": math.prod, "+": sum, "capped": min}.get(size.op)
    parts = [number(part, sizes) for part in size.arguments] if combine else [None]
    return None if None in parts else combine(parts)


def assert_parts(flow, together, alone, part, sizes):
    """Each value that has no stop holds the solo answer in `part` of its rows or positions.

    Returns how many values with places were compared.
    """
    compared = 0
    for value, array in together.items():
        if isinstance(places := flow.state(value), Stop) or isinstance(array, list):
            continue
        outers = [number(place.outer, sizes) for place in places]
        if None in outers or not array.size:
            continue
        for (axis, _), outer in zip(places, outers, strict=True):
            before, after = array.shape[:axis], array.shape[axis + 1 :]
            # A table that is sliced to the length may end before the padding does.
            slots = number(count_in(flow.facts.shape(value)[axis], flow.mark), sizes)
            split = array.reshape(*before, outer, slots, -1, *after)
            array = split[(slice(None),) * (axis + 1) + (part,)].reshape(*before, -1, *after)
        want = alone[value]
        assert array.shape == want.shape, value.name
        if want.dtype.kind == "f":
            scale = np.abs(want[np.isfinite(want)]).max(initial=1)
            np.testing.assert_allclose(array, want, 1e-3, 1e-4 * scale, err_msg=value.name)
        else:
            np.testing.assert_array_equal(array, want, value.name)
        compared += bool(places)
    return compared
