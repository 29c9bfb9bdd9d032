"""A plain ONNX model, of ops that onnxruntime knows, as one session. It is not lowered, and needs no `onnx` package."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from opweave.analysis.dtypes import infer_dtypes
from opweave.errors import ModelError, reading
from opweave.formats import Selection, onnx_file
from opweave.graph.ir import Graph
from opweave.graph.names import name_values
from opweave.loading.rewriting import analyse_and_rewrite
from opweave.model import Model, Placement, Report
from opweave.rewrites.passes import Target
from opweave.rewrites.prune import prune
from opweave.rewrites.quantized.saturation import has_untyped_weights
from opweave.runtime.session import DOMAINS, FALSE_KERNELS, Session, Settings, Source


def load_plain(file: Path, selection: Selection, settings: Settings) -> Model | None:
    """The model, or None if it has to be lowered."""
    with reading(file):
        prepared = _prepare(file, selection, Target.of(settings))
    if prepared is None:
        return None
    source, report, labels = prepared
    try:
        session = Session(source, settings)
    except ModelError:
        # Lowering finds kernels for missing types and converts opsets. If it fails too, it names the node.
        return None
    outputs = [spec.labelled(labels.get(spec.name, ())) for spec in session.outputs]
    report = replace(report, inputs=session.inputs, outputs=outputs)
    return Model(session.run, report, [spec for spec in session.overridable if spec.name != report.lengths_input])


def _prepare(
    file: Path, selection: Selection, target: Target
) -> tuple[Source, Report, dict[str, tuple[str, ...]]] | None:
    """The graph ends with this call, so that the pages of the file that were read are let go before a session loads."""
    model = onnx_file.read(file, selection)
    graph = model.graph
    ops = Counter(Placement(node.domain, node.op, "onnxruntime") for node in graph.walk())
    if any(placement.domain not in DOMAINS for placement in ops):
        return None
    infer_dtypes(graph)
    if _needs_lowering(graph, target):
        return None
    for value in model.overridable:
        assert value.const is not None
        graph.defaults[value], value.const = value.const, None
    as_read, declared = _outline(graph), [value.shape for value in graph.outputs]
    prune(graph)
    _forget_inner_shapes(graph, with_outputs=not target.free_batch)
    report = analyse_and_rewrite(graph, model.opsets.get("", 0), target, lowered=False)
    if not target.free_batch:
        for value, shape in zip(graph.outputs, declared, strict=True):
            value.shape = shape
    # Given the file itself, onnxruntime would keep the external weights of a body mapped, whatever the settings say.
    if model.edited or model.external_in_nodes or target.free_batch or _outline(graph) != as_read:
        name_values(graph, {value.name: value for value in graph.outputs})
        source = Source.of(graph, model.opsets)
    else:
        source = Source.of_file(file, graph, model.external_files)
    return source, replace(report, format="onnx", ops=ops, sessions=1), dict(model.labels)


def _forget_inner_shapes(graph: Graph, with_outputs: bool) -> None:
    """People free an input's size by editing the file, and leave its other declared shapes as they were."""
    kept = () if with_outputs else set(graph.outputs)
    for node in graph.nodes:
        for value in node.results:
            value.shape = value.shape if value in kept else None


def _outline(graph: Graph) -> list[object]:
    """Equal before and after a rewrite only if that changed nothing. Nodes and values compare by identity."""
    return [(node, node.op, id(node.attributes), *node.inputs) for node in graph.walk()]


def _needs_lowering(graph: Graph, target: Target) -> bool:
    return (
        any(value.quantization for value in (*graph.inputs, *graph.outputs))
        or any((node.op, str(x.dtype)) in FALSE_KERNELS for node in graph.walk() for x in node.inputs[:1] if x)
        or (target.unsigned_weights and has_untyped_weights(graph))
        or _divides_by_given_integers(graph)
    )


def _divides_by_given_integers(graph: Graph) -> bool:
    """The lowest integer over -1 ends the process. Lowering guards a division whose divisor a request can choose."""
    from_data = set(graph.inputs)
    for node in graph.walk():
        divides = node.op in ("Div", "Mod") and not from_data.isdisjoint(node.inputs[-1:])
        if divides and any(value.dtype in (np.int32, np.int64) for value in node.reads()):
            return True
        if node.bodies or (not from_data.isdisjoint(node.inputs) and node.op not in ("Shape", "Size")):
            from_data.update(node.results, *(body.inputs for body in node.bodies.values()))
    return False
