"""A model of ops that onnxruntime knows: one session, made from the file as it is."""

from collections import Counter
from pathlib import Path

from opweave.errors import ModelError
from opweave.formats import Selection
from opweave.formats import onnx_outline as outline
from opweave.model import Model, Placement, Report
from opweave.passes.products import unsafe_optimizers
from opweave.passes.traits import analyse, may_divide_by_given_integers
from opweave.runtime.outline import without_unknown_fields
from opweave.runtime.session import DOMAINS, FALSE_KERNELS, Session, Settings, Source


def load_plain(file: Path, selection: Selection, settings: Settings) -> Model | None:
    """The model, or None if it has to be lowered."""
    model = outline.read(file)
    files = outline.find_external_files(model, file)
    changed, labels = outline.adapt(model, selection)
    graph = outline.skeleton(model)
    if not changed:
        # onnxruntime reads the file itself, so our copy of the weights can go first.
        model = without_unknown_fields(model)
    ops = Counter(Placement(node.domain, node.op, "onnxruntime") for node in graph.walk() if node.label)
    edges = {info.name for info in (*model.graph.input, *model.graph.output)}
    annotated = any(annotation.tensor_name in edges for annotation in model.graph.quantization_annotation)
    if annotated or any(placement.domain not in DOMAINS for placement in ops):
        return None
    # onnxruntime would let such a request end the process. Lowering guards the division.
    if may_divide_by_given_integers(graph, {value for value in graph.inputs if value.dtype is not None}):
        return None
    try:
        session = Session(
            Source(model, None if changed else file, files, disabled_optimizers=unsafe_optimizers(graph)), settings
        )
    except ModelError:
        # Lowering finds kernels for missing types and converts opsets. If it fails too, it names the node.
        return None
    types = {str(spec.dtype) for spec in (*session.inputs, *session.outputs)}
    if any((placement.op, dtype) in FALSE_KERNELS for placement in ops for dtype in types):
        return None
    outputs = [spec.labelled(labels.get(spec.name, ())) for spec in session.outputs]
    return Model(session.run, Report("onnx", session.inputs, outputs, ops, 1, analyse(graph)), session.overridable)
