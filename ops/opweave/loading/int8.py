"""`precision: int8` for a lowered model: each of its sessions is rewritten as a plain model would be."""

from dataclasses import replace
from pathlib import Path

from opweave.analysis.draft import Draft
from opweave.formats import Format, Selection
from opweave.loading.lowering import compile_file
from opweave.model import Model
from opweave.rewrites.quantized.int8 import quantize_products
from opweave.runtime.outline import OutlineModel
from opweave.runtime.plan import SessionStep
from opweave.runtime.saturation import signed_weights_saturate
from opweave.runtime.session import Settings, Source


def load_lowered_as_int8(file: Path, file_format: Format, selection: Selection, settings: Settings) -> Model:
    compiled = compile_file(file, file_format, selection, settings)
    if isinstance(compiled, Model):
        return compiled
    steps, total = list(compiled.plan.steps), 0
    for index, step in enumerate(steps):
        if isinstance(step, SessionStep):
            draft = Draft(Source(OutlineModel.FromString(step.model), constants=step.constants))
            if count := quantize_products(draft, signed_weights_saturate()):
                source = draft.edited()
                steps[index] = replace(step, model=source.model.SerializeToString(), constants=source.constants)
                total += count
    plan, report = replace(compiled.plan, steps=steps), replace(compiled.report, int8_products=total)
    return replace(compiled, plan=plan, report=report).start(file, settings)
