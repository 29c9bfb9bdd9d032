"""Loads a model that was exported for one row with its first axis free. The caller has to check its answers."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from opweave import formats
from opweave.analysis.draft import Draft
from opweave.errors import ModelError, one_line
from opweave.formats import onnx_outline
from opweave.loading import load_with
from opweave.model import Model
from opweave.rewrites.general.rows import BATCH, target_for_any_rows
from opweave.runtime.outline import Outline, all_nodes
from opweave.runtime.session import DOMAINS, Settings, Source

# Before this version of the format, every initializer had to be listed as an input.
_IR_WITH_CONSTANTS = 4


def load_for_any_rows(file: Path, selection: formats.Selection, settings: Settings) -> Model:
    model = onnx_outline.read(file) if formats.identify(file) is formats.ONNX else None
    if model is None or any(node.domain not in DOMAINS for node in all_nodes(model.graph.node)):
        return load_with(file, selection, replace(settings, free_batch=True))
    # A plain model is served without `onnx`, so it is not lowered. Its edited copy loads as any other file does.
    files = onnx_outline.find_external_files(model, file)
    _free_first_axis(model, files)
    try:
        with tempfile.TemporaryDirectory() as folder:
            for location, path in files.items():
                Path(folder, location).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, Path(folder, location))
            Path(folder, file.name).write_bytes(model.SerializeToString())
            del model
            return load_with(Path(folder, file.name), selection, settings)
    except OSError as error:
        raise ModelError(f"cannot write a temporary copy: {error.strerror or one_line(error)}") from error


def _free_first_axis(model: Outline, files: Mapping[str, Path]) -> None:
    graph, weights = model.graph, {tensor.name for tensor in model.graph.initializer}
    inputs = [info for info in graph.input if info.name not in weights]
    if model.ir_version < _IR_WITH_CONSTANTS:
        del graph.input[:]
        graph.input.extend(inputs)
        model.ir_version, inputs = _IR_WITH_CONSTANTS, graph.input
    for info in (*inputs, *graph.output):
        sizes = info.type.tensor_type.shape.dim
        if sizes and sizes[0].dim_value == 1:
            sizes[0].ClearField("dim_value")
            sizes[0].dim_param = BATCH
    # onnxruntime would build on the 1 in these.
    del graph.value_info[:]
    draft, from_inputs = Draft(Source(model, external_files=files)), {info.name for info in inputs}
    for node in graph.node:
        if any(attribute.HasField("g") for attribute in node.attribute):
            raise ModelError(f"its {node.op_type} has a body that was built for one row")
        if node.op_type == "Shape" or from_inputs.isdisjoint(node.input):
            continue
        from_inputs.update(filter(None, node.output))
        given = draft.array(node.input[-1]) if node.op_type == "Reshape" else None
        if given is not None and (target := target_for_any_rows(given.ravel().tolist())):
            node.input[-1] = draft.constant(target)
            # Without `allowzero`, a 0 copies the input's size.
            del node.attribute[:]
