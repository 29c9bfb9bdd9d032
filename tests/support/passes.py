"""Runs chosen rewrites alone."""

from dataclasses import replace
from types import SimpleNamespace

from opweave.analysis.dtypes import infer_dtypes
from opweave.formats import ONNX, Selection
from opweave.graph.names import name_values
from opweave.rewrites.general.shapes import record_shapes
from opweave.rewrites.passes import PASSES, Target, run_passes
from opweave.runtime.session import Session, Settings, Source


def after_passes(file, *functions, target=None):
    """A plain file after only these passes: its `graph`, its `ops` apart from Identity, and `run`."""
    source = ONNX.read(file, Selection())
    graph, opset = source.graph, source.opsets[""]
    infer_dtypes(graph)
    record_shapes(graph, opset)
    run_passes(
        graph, opset, target or Target(), True, [replace(p, lowered=True) for p in PASSES if p.function in functions]
    )
    names = [value.name for value in graph.outputs]
    name_values(graph, dict(zip(names, graph.outputs, strict=True)))
    session = Session(Source.of(graph, source.opsets), Settings(optimize=False))
    return SimpleNamespace(
        graph=graph,
        ops=[node.op for node in graph.nodes if node.op != "Identity"],
        run=lambda feeds: dict(zip(names, session.run(names, feeds), strict=True)),
    )
