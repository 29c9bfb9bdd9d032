"""A model of ops that onnxruntime knows: one session, made from the file as it is unless it is packed or quantised."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from opweave.analysis.draft import Draft
from opweave.analysis.traits import analyse, may_divide_by_given_integers
from opweave.errors import ModelError
from opweave.formats import Selection
from opweave.formats import onnx_outline as outline
from opweave.model import Model, Placement, Report
from opweave.rewrites.encoders import LENGTHS, pack
from opweave.rewrites.general.matmul_workaround import unsafe_optimizers
from opweave.rewrites.quantized.int8 import quantize_products
from opweave.runtime.outline import without_unknown_fields
from opweave.runtime.saturation import signed_weights_saturate
from opweave.runtime.session import CPU, DOMAINS, FALSE_KERNELS, Session, Settings, Source

# Its kernel takes four times as long as the Add and LayerNormalization that it replaces (onnxruntime 1.32).
_SLOWER_ON_CPU = ("SkipLayerNormFusion",)


def load_plain(file: Path, selection: Selection, settings: Settings) -> Model | None:
    """The model, or None if it has to be lowered."""
    model = outline.read(file)
    files = outline.find_external_files(model, file)
    changed, labels = outline.adapt(model, selection)
    graph = outline.skeleton(model)
    ops = Counter(Placement(node.domain, node.op, "onnxruntime") for node in graph.walk() if node.label)
    edges = {info.name for info in (*model.graph.input, *model.graph.output)}
    annotated = any(annotation.tensor_name in edges for annotation in model.graph.quantization_annotation)
    if annotated or any(placement.domain not in DOMAINS for placement in ops):
        return None
    # onnxruntime would let such a request end the process. Lowering guards the division.
    if may_divide_by_given_integers(graph, {value for value in graph.inputs if value.dtype is not None}):
        return None
    traits, on_cpu = analyse(graph), list(settings.providers) == [CPU]
    disabled = [*unsafe_optimizers(graph), *(_SLOWER_ON_CPU if on_cpu else ())]
    draft = Draft(Source(model, None, files, disabled_optimizers=disabled))
    try:
        packed = settings.packing and on_cpu and not traits.mixes_rows and pack(draft)
        quantized = quantize_products(draft, signed_weights_saturate()) if settings.precision == "int8" else 0
    except UnicodeDecodeError:
        raise ModelError(f"{file} is damaged: the name of a tensor is not UTF-8") from None
    source = draft.edited() if packed or quantized else draft.source
    if not (changed or packed or quantized):
        source = replace(source, model=without_unknown_fields(model), file=file)
    # The source has what onnxruntime needs, so our copy of the file can go first.
    del model, draft
    try:
        session = Session(source, settings)
    except ModelError:
        # Lowering finds kernels for missing types and converts opsets. If it fails too, it names the node.
        return None
    types = {str(spec.dtype) for spec in (*session.inputs, *session.outputs)}
    if any((placement.op, dtype) in FALSE_KERNELS for placement in ops for dtype in types):
        return None
    outputs = [spec.labelled(labels.get(spec.name, ())) for spec in session.outputs]
    lengths = LENGTHS if packed else None
    report = Report("onnx", session.inputs, outputs, ops, 1, traits, lengths_input=lengths, int8_products=quantized)
    return Model(session.run, report, [spec for spec in session.overridable if spec.name != lengths])
